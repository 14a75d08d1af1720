//! Fault injection: functions that only the mock driver exports.

use std::{
    ffi::{CStr, c_char, c_int},
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use busway_cuda::sys::{CUdevice_attribute, CUresult};

use crate::{abi::CuResult, state::state, stream_thread::sleep_while};

struct Failure {
    prefix: String,
    skip: u64,
    times: u64,
}

static FAILURE: Mutex<Failure> = Mutex::new(Failure { prefix: String::new(), skip: 0, times: 0 });
pub(crate) static CORRUPT_NEXT_DMA: AtomicBool = AtomicBool::new(false);
static UNMAP_AFTER_DMA: Mutex<Option<[usize; 2]>> = Mutex::new(None);
static ATTRIBUTE: Mutex<Option<(CUdevice_attribute, c_int)>> = Mutex::new(None);
static HOLD_DMAS: AtomicBool = AtomicBool::new(false);
static HELD_DMAS: AtomicUsize = AtomicUsize::new(0);

/// These only restore a thread's state, and cannot fail after the call that changed it.
const INFALLIBLE: [&str; 2] = ["cuCtxPopCurrent_v2", "cuThreadExchangeStreamCaptureMode"];

pub(crate) fn check(function: &str) -> CuResult {
    let mut failure = FAILURE.lock().unwrap();
    if failure.times == 0
        || !function.starts_with(&failure.prefix)
        || INFALLIBLE.contains(&function)
    {
        return Ok(());
    }
    if failure.skip > 0 {
        failure.skip -= 1;
        return Ok(());
    }
    failure.times -= 1;
    Err(CUresult::CUDA_ERROR_UNKNOWN)
}

pub(crate) fn wait_while_held() {
    if HOLD_DMAS.load(SeqCst) {
        HELD_DMAS.fetch_add(1, SeqCst);
        sleep_while(|| HOLD_DMAS.load(SeqCst));
        HELD_DMAS.fetch_sub(1, SeqCst);
    }
}

/// Of the calls whose name starts with `prefix`, lets `skip` through and fails the next `times`.
/// Returns how many of the previous request's failures had not happened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn testDriverFail(prefix: *const c_char, skip: u64, times: u64) -> u64 {
    // SAFETY: the caller passes a C string.
    let prefix = unsafe { CStr::from_ptr(prefix) }.to_string_lossy().into_owned();
    std::mem::replace(&mut *FAILURE.lock().unwrap(), Failure { prefix, skip, times }).times
}

/// Flips a byte in the next copy to or from pinned memory.
#[unsafe(no_mangle)]
pub extern "C" fn testDriverCorruptNextDma() {
    CORRUPT_NEXT_DMA.store(true, SeqCst);
}

/// Makes a range inaccessible directly after the next DMA. A real DMA still works on pinned pages
/// that the program has unmapped, but the mock's would fault.
#[unsafe(no_mangle)]
pub extern "C" fn testDriverUnmapAfterNextDma(start: usize, len: usize) {
    *UNMAP_AFTER_DMA.lock().unwrap() = Some([start, len]);
}

pub(crate) fn after_dma() {
    if let Some([start, len]) = UNMAP_AFTER_DMA.lock().unwrap().take() {
        // SAFETY: the program no longer uses the range.
        unsafe { libc::mprotect(start as _, len, libc::PROT_NONE) };
    }
}

/// Gives one attribute of every GPU this value, and the others their usual ones.
#[unsafe(no_mangle)]
pub extern "C" fn testDriverSetAttribute(attribute: CUdevice_attribute, value: c_int) {
    *ATTRIBUTE.lock().unwrap() = Some((attribute, value));
}

pub(crate) fn attribute(wanted: CUdevice_attribute) -> Option<c_int> {
    ATTRIBUTE.lock().unwrap().filter(|set| set.0 == wanted).map(|set| set.1)
}

/// Stalls copies on every stream, as a blocked stream on the same hardware queue does.
#[unsafe(no_mangle)]
pub extern "C" fn testDriverHoldDmas(hold: bool) {
    HOLD_DMAS.store(hold, SeqCst);
}

#[unsafe(no_mangle)]
pub extern "C" fn testDriverWaitForHeldDmas(streams: usize) {
    sleep_while(|| HELD_DMAS.load(SeqCst) < streams);
}

#[unsafe(no_mangle)]
pub extern "C" fn testDriverPinnedBytes() -> usize {
    state()
        .allocations
        .values()
        .filter(|allocation| allocation.is_pinned())
        .map(|allocation| allocation.len)
        .sum()
}
