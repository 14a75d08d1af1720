//! Keeps pinned files from costing the program an allocation.

use busway::in_place::{self, release};
use busway_cuda::{
    Context,
    sys::{CUdeviceptr, CUmemAllocationProp, CUmemGenericAllocationHandle, CUresult},
};
use busway_host::hook_guard;

/// Makes an allocation, and makes it again without the pinned files if they `may_be_why` it failed.
pub fn retry_without_pinned_files(
    driver: impl Fn() -> CUresult,
    may_be_why: impl FnOnce() -> bool,
) -> CUresult {
    let result = driver();
    let has_unpinned = result == CUresult::CUDA_ERROR_OUT_OF_MEMORY
        && release::has_pinned_files()
        && hook_guard(|| may_be_why() && release::unpin_all()) == Some(true);
    if has_unpinned { driver() } else { result }
}

fn allocate(len: usize, driver: impl Fn() -> CUresult) -> CUresult {
    let free = || Context::current().ok()??.free_memory().ok();
    retry_without_pinned_files(driver, || {
        free().is_some_and(|free| len <= free + in_place::page_table_len())
    })
}

driver_hooks! {
    fn cuMemAlloc_v2(out: *mut CUdeviceptr, len: usize) [driver] { allocate(len, driver) }
    fn cuMemCreate(
        out: *mut CUmemGenericAllocationHandle, len: usize, properties: *const CUmemAllocationProp, flags: u64,
    ) [driver] {
        allocate(len, driver)
    }
}
