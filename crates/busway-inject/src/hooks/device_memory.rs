//! Keeps pinned files from costing the program an allocation.

use busway::in_place::release;
use busway_cuda::sys::{CUdeviceptr, CUmemAllocationProp, CUmemGenericAllocationHandle, CUresult};
use busway_host::hook_guard;

/// Pinned files take GPU memory for their page tables, and count against any cap on pinned memory.
pub fn retry_without_pinned_files(driver: impl Fn() -> CUresult) -> CUresult {
    match driver() {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY if hook_guard(release::unpin_all) == Some(true) => {
            driver()
        }
        result => result,
    }
}

driver_hooks! {
    fn cuMemAlloc_v2(out: *mut CUdeviceptr, len: usize) [driver] { retry_without_pinned_files(driver) }
    fn cuMemCreate(
        out: *mut CUmemGenericAllocationHandle, len: usize, properties: *const CUmemAllocationProp, flags: u64,
    ) [driver] {
        retry_without_pinned_files(driver)
    }
}
