//! Follows the program's pinned memory, for the `memcpy` hook.

use std::ffi::{c_uint, c_void};

use busway::Workers;
use busway_cuda::{
    Context,
    sys::{CU_MEMHOSTALLOC_WRITECOMBINED, CU_MEMHOSTREGISTER_IOMEMORY, CUresult},
};
use busway_host::{fork, hook_guard};
use busway_tensors::thresholds::MIN_MEMCPY_LEN;

use super::memory;
use crate::{pinned, stats};

/// Workers start here because `memcpy` may neither make threads nor call CUDA.
fn track(
    result: CUresult,
    start: impl FnOnce() -> *mut c_void,
    len: usize,
    is_plain_memory: bool,
) -> CUresult {
    if result == CUresult::CUDA_SUCCESS && len > 0 && !fork::is_child() {
        hook_guard(|| {
            stats::attach_once();
            let workers =
                (is_plain_memory && len >= MIN_MEMCPY_LEN).then(workers_for_this_gpu).flatten();
            let start = start() as usize;
            pinned::add(start..start + len, workers);
            if workers.is_some() {
                memory::enable_memcpy_hook();
            }
        });
    }
    result
}

fn workers_for_this_gpu() -> Option<&'static Workers> {
    let device = Context::current().ok()??.device().ok()?;
    (!device.shares_host_memory().ok()?).then(|| Workers::near(device))
}

fn allocated(result: CUresult, out: *mut *mut c_void, len: usize, flags: c_uint) -> CUresult {
    // SAFETY: on success the driver has just written there.
    track(result, || unsafe { out.read() }, len, flags & CU_MEMHOSTALLOC_WRITECOMBINED == 0)
}

fn registered(result: CUresult, start: *mut c_void, len: usize, flags: c_uint) -> CUresult {
    track(result, || start, len, flags & CU_MEMHOSTREGISTER_IOMEMORY == 0)
}

driver_hooks! {
    fn cuMemHostAlloc(out: *mut *mut c_void, len: usize, flags: c_uint) [driver] {
        allocated(driver(), out, len, flags)
    }
    fn cuMemAllocHost_v2(out: *mut *mut c_void, len: usize) [driver] {
        allocated(driver(), out, len, 0)
    }
    fn cuMemHostRegister(start: *mut c_void, len: usize, flags: c_uint) [driver] {
        registered(driver(), start, len, flags)
    }
    fn cuMemHostRegister_v2(start: *mut c_void, len: usize, flags: c_uint) [driver] {
        registered(driver(), start, len, flags)
    }
    fn cuMemFreeHost(start: *mut c_void) [driver] {
        pinned::remove(start as usize);
        driver()
    }
    fn cuMemHostUnregister(start: *mut c_void) [driver] {
        pinned::remove(start as usize);
        driver()
    }
}
