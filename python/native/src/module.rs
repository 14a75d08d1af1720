//! The names that Python sees. `_native.pyi` has their types.

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        device_array::{DeviceArray, allocate},
        dtypes::Narrowing,
        errors::{CudaError, OutOfMemoryError},
        gpu::{Event, check_gpu, current_gpu, own_stream, parse_vram, synchronize},
        load::{StoredTensor, open_safetensors, read, read_into},
        mapped_memory::MappedMemory,
        pack::pack,
        packed::Packed,
        pinned::any_pinned,
        placement::render_placement,
        prefetcher::{CapturedUploads, Prefetcher},
        recording::{Recorder, run_summary},
        save::{FolderLock, Save, empty_cache, parse_size, remove_abandoned_drafts, replace_file},
        torch_file::{StoredFile, max_unshared_len},
        transfers::{download, is_packed, upload},
    };

    #[pymodule_export]
    const UNPACKING_BYTES: usize = busway::Unpacker::MEMORY;

    #[pymodule_export]
    const CHUNK_BYTES: usize = busway::Prefetcher::CHUNK;

    #[pymodule_export]
    #[expect(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
