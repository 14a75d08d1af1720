//! The driver's copy functions (`cuMemcpy*`), for code that intercepts or traces them.
//!
//! [`copy_functions!`](crate::copy_functions) lists each signature once. The preloaded library
//! generates its hooks from that list, and [`CopyCall`] decodes CUPTI's callback parameters with it.

mod arguments;
mod decode;
mod signatures;

pub use arguments::{
    AttributedCopy, BatchCopy, CopyKind, CopyStream, LinearCopy, StridedCopy, StridedShape,
};
pub use decode::CopyCall;
