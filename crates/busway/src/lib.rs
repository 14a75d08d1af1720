//! Copies between ordinary (pageable) host memory and a CUDA GPU at full PCIe bandwidth.
//! An upload is a host-to-device (H2D) `cudaMemcpy`, and a download a device-to-host (D2H) one.
//!
//! The driver stages such copies on one thread. An [`Engine`] stages them through a pinned ring on
//! many, and leaves to the driver whatever would not gain.
//!
//! | for | use |
//! | --- | --- |
//! | one slice | [`Engine::upload`], [`Engine::download`] |
//! | many, or strided or narrowed arrays | [`Engine::upload_all`], [`Engine::download_all`] |
//! | safetensors files | `Checkpoint`, with the default feature `checkpoints` |
//! | lossless compression, for data that is uploaded more than once | [`Packed`], [`Unpacker`] |
//! | copies hidden behind compute | [`Pipeline`] |
//! | another library's memory and streams | [`RawDeviceMemory`], [`cuda::StreamRef::from_raw`] |
//!
//! Every safe call has finished with its buffers when it returns, even with an error.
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

mod admission;
mod array;
mod batch;
#[macro_use]
mod bypass;
#[cfg(feature = "checkpoints")]
mod checkpoint;
mod device_memory;
mod direction;
mod engine;
mod error;
#[cfg(feature = "checkpoints")]
mod host_copies;
#[doc(hidden)]
pub mod in_place;
#[cfg(feature = "checkpoints")]
#[doc(hidden)]
pub mod load;
mod packed;
mod pipeline;
mod plan;
#[cfg(feature = "checkpoints")]
#[doc(hidden)]
pub mod save;
mod segment_copies;
#[doc(hidden)]
pub mod shared;
mod small_downloads;
mod staging;
#[doc(hidden)]
pub mod strided;
mod transfer;

pub use admission::Admitted;
pub use array::Source;
pub use batch::{Download, Upload};
pub use busway_cuda as cuda;
pub use busway_host::{self as host, workers::Workers};
pub use busway_tensors::{Dtype, Kind, Layout, Narrowing};
pub use bypass::Bypass;
#[cfg(feature = "checkpoints")]
pub use checkpoint::{Checkpoint, StoredTensor};
pub use device_memory::{DeviceMemory, RawDeviceMemory};
pub use direction::Direction;
pub use engine::{Engine, Route};
pub use error::{Error, Result};
#[doc(hidden)]
pub use packed::{CapturedUploads, Prefetcher};
pub use packed::{Packed, Unpacker};
pub use pipeline::{Pipeline, Step};
pub use transfer::{Transfer, Waiting};
