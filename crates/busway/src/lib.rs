//! Copies between ordinary (pageable) host memory and a CUDA GPU at the speed of the link.
//!
//! The driver stages such copies on one thread. An [`Engine`] stages them through a pinned ring on
//! many, and leaves to the driver whatever would not gain.
//!
//! ```no_run
//! use busway::cuda::{Device, DeviceBuffer, PrimaryContext, Stream};
//!
//! let context = PrimaryContext::retain(Device::get(0)?)?;
//! let engine = busway::Engine::new(*context)?;
//! let stream = Stream::new(&context)?;
//!
//! let mut data = vec![7u8; 256 << 20];
//! let mut buffer = DeviceBuffer::new(&context, data.len())?;
//! engine.upload(&mut buffer, &data, stream.handle())?;
//! engine.download(&mut data, &buffer, stream.handle())?;
//! # Ok::<(), busway::cuda::Error>(())
//! ```

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("busway runs on x86-64 Linux only");

mod bypass;
mod engine;
pub mod host;
mod pages;
mod plan;
mod ring;
mod staging;
mod stores;
mod transfer;
mod workers;

pub use busway_cuda as cuda;
pub use bypass::Bypass;
pub use engine::{Engine, Route};
pub use transfer::{Admitted, Direction, Transfer, Waiting};
pub use workers::Workers;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
