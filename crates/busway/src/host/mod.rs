//! The host: which cores this process may use, and which are near a GPU.

mod cache;
mod cpus;
#[doc(hidden)]
pub mod faults;
#[doc(hidden)]
pub mod guard;
mod maps;
mod numa;
mod signals;

pub(crate) use cache::shared_cache_size;
pub use cpus::{Cpus, fair_share};
pub use numa::NumaNode;
pub use signals::BlockedSignals;
