//! `busway._native`: turns Python's arrays into the `busway` crate's, and releases the GIL.
//!
//! It trusts the adapters in `python/busway` with addresses and streams. `_native.pyi` has the types.

mod device_array;
mod dtypes;
mod errors;
mod gpu;
mod packed;
mod pending_upload;
mod pinned;
mod recording;
mod target;
mod transfers;
mod view;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        device_array::{DeviceArray, allocate},
        dtypes::Narrowing,
        errors::{CudaError, OutOfMemoryError},
        gpu::{Event, check_gpu, current_gpu, own_stream, parse_vram, synchronize},
        packed::{Packed, pack},
        pending_upload::PendingUpload,
        pinned::any_pinned,
        recording::{Recorder, run_summary},
        transfers::{Checkpoint, download, is_packed, upload},
    };

    #[pymodule_export]
    const UNPACKING_BYTES: usize = busway::Unpacker::MEMORY;

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
