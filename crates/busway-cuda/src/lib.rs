//! The CUDA driver, loaded at run time.
//!
//! There are three tiers. [`sys`] is the raw API. [`call!`] and [`query!`] turn a missing library,
//! a missing function or an error code into a [`Result`]. The handle types own what they create.
//! Nothing here panics if there is no driver.

mod context;
pub mod copies;
pub mod cublas;
pub mod cupti;
mod device;
pub mod dma_batch;
pub mod driver;
mod error;
mod event;
pub mod installs;
pub mod kernels;
mod launch;
mod library;
mod memory;
mod pinned_mapping;
mod pointer;
pub mod registration;
pub mod segments;
mod stream;
pub mod sys;
pub mod unpack;

pub use context::{Context, ContextGuard, PrimaryContext};
pub use device::Device;
pub use error::{Error, Result};
pub use event::Event;
pub use memory::{DeviceBuffer, DevicePtr, PinnedBuffer};
pub use pinned_mapping::PinnedMapping;
pub use pointer::{MemoryKind, PointerInfo};
pub use stream::{RelaxedCapture, Stream, StreamRef};
