//! Describes tensors without touching their elements. It needs no CUDA, and builds on any platform.

#[cfg(feature = "checkpoints")]
pub mod checkpoint;
mod dtype;
mod error;
mod layout;
mod narrowing;
pub mod runs;
#[cfg(feature = "checkpoints")]
pub mod safetensors;
pub mod thresholds;
pub mod upload_history;

pub use dtype::{Dtype, Kind};
pub use error::{Error, Result};
pub use layout::{Axes, Layout};
pub use narrowing::Narrowing;
