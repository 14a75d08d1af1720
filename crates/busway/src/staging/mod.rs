//! The pipelines between pageable memory, the ring and the GPU.
//!
//! The calling thread alone talks to the driver, and puts each DMA on the program's own stream, as
//! the driver's staging does. Between calls it copies like any worker.

mod cargo;
mod download;
mod link;
mod prefault;
mod upload;
mod wait;

pub use cargo::Cargo;
pub use download::download;
pub use link::Flights;
pub use prefault::Prefault;
pub use upload::{Landing, upload};
pub use wait::wait_for_earlier_work;
