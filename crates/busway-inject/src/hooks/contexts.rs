//! The start of CUDA in a process, and the end of its contexts.

use std::{ffi::c_uint, sync::atomic::Ordering::Relaxed};

use busway::in_place::ContextEnd;
use busway_cuda::{
    MemoryKind, PointerInfo, driver,
    sys::{CUcontext, CUdevice, CUresult},
};
use busway_host::{fork, hook_guard};

use crate::{allocations, engines, pinned, stats};

fn started(result: CUresult) -> CUresult {
    hook_guard(|| {
        stats::attach();
        match result {
            CUresult::CUDA_SUCCESS => {
                stats::count_this_process();
                // This takes the loader's lock, for which a copy must not have to wait.
                driver::loaded();
            }
            error => stats::current().init_error.store(error.0, Relaxed),
        }
    });
    result
}

/// Ending a context frees its pinned memory, and a release may or may not end one. So afterwards we
/// ask the driver what is left.
fn may_end_context(driver: impl FnOnce() -> CUresult) -> CUresult {
    if fork::is_child() {
        return driver();
    }
    let is_pinned = |start: usize| {
        let info = hook_guard(|| PointerInfo::of(start as u64));
        matches!(info, Some(Ok(PointerInfo { kind: MemoryKind::Pinned, .. })))
    };
    let files = hook_guard(ContextEnd::begin);
    let result = pinned::suspend_during(driver, is_pinned);
    hook_guard(|| {
        files.into_iter().for_each(ContextEnd::finish);
        allocations::free_ended();
        engines::drop_ended();
    });
    result
}

driver_hooks! {
    fn cuInit(flags: c_uint) [driver] { started(driver()) }
    fn cuCtxDestroy(context: CUcontext) [driver] { may_end_context(driver) }
    fn cuCtxDestroy_v2(context: CUcontext) [driver] { may_end_context(driver) }
    fn cuDevicePrimaryCtxReset(device: CUdevice) [driver] { may_end_context(driver) }
    fn cuDevicePrimaryCtxReset_v2(device: CUdevice) [driver] { may_end_context(driver) }
    fn cuDevicePrimaryCtxRelease(device: CUdevice) [driver] { may_end_context(driver) }
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) [driver] { may_end_context(driver) }
}
