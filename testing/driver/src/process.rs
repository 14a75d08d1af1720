//! Whether the driver is usable in this process: after `cuInit`, before exit, and not in a forked child.

use std::{
    process,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
};

use busway_cuda::sys::CUresult;

use crate::abi::CuResult;

/// The ID of the process that called `cuInit`, or zero.
static STARTED_IN: AtomicU32 = AtomicU32::new(0);
static HAS_EXITED: AtomicBool = AtomicBool::new(false);

/// Returns whether this is the first call.
pub fn initialize() -> bool {
    extern "C" fn at_exit() {
        HAS_EXITED.store(true, SeqCst);
    }
    let is_first = STARTED_IN.swap(process::id(), SeqCst) == 0;
    if is_first {
        // SAFETY: this library is never unloaded.
        unsafe { libc::atexit(at_exit) };
    }
    is_first
}

pub fn check_alive(function: &str) -> CuResult {
    let started_in = STARTED_IN.load(SeqCst);
    let needs_no_start = function.starts_with("cuGet") || (function == "cuInit" && started_in == 0);
    match () {
        () if HAS_EXITED.load(SeqCst) => Err(CUresult::CUDA_ERROR_DEINITIALIZED),
        () if needs_no_start || started_in == process::id() => Ok(()),
        () => Err(CUresult::CUDA_ERROR_NOT_INITIALIZED),
    }
}

pub fn is_forked_child() -> bool {
    STARTED_IN.load(SeqCst) != process::id()
}
