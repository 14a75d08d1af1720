//! Staging: copies between pageable memory and the GPU, through a pinned ring buffer.
//!
//! The calling thread alone calls the driver, and puts each DMA on the program's own stream, as the
//! driver's staging does. Between calls it copies like any worker.

mod budget;
mod copy;
mod dma_queue;
mod download;
mod in_flight;
mod prefault;
mod ring;
mod stager;
mod upload;
mod wait;

pub use copy::StagedCopy;
pub use stager::Stager;
pub use wait::wait_for;
