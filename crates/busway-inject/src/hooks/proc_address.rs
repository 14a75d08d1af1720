//! `cuGetProcAddress`, through which the CUDA runtime finds the driver's functions.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    sync::atomic::Ordering::Relaxed,
};

use busway::in_place::captures;
use busway_cuda::sys::{CUdriverProcAddressQueryResult, CUresult};
use busway_host::hook_guard;

use super::table;
use crate::stats;

/// Before CUDA 3.2 sizes had 32 bits, and busway does not hook those functions.
const OLDEST_HOOKED_VERSION: c_int = 3020;

fn replace_answer(
    result: CUresult,
    name: *const c_char,
    answer: *mut *mut c_void,
    version: c_int,
) -> CUresult {
    // SAFETY: on success the driver has read the name and written any answer.
    unsafe {
        if result == CUresult::CUDA_SUCCESS
            && let Some(answer) = answer.as_mut()
            && !answer.is_null()
        {
            if let Some(hook) = table::replacing(*answer as usize) {
                *answer = hook.address() as *mut c_void;
            } else if version >= OLDEST_HOOKED_VERSION && is_main_copy(CStr::from_ptr(name)) {
                hook_guard(stats::attach);
                stats::current().unknown_entry_points.fetch_add(1, Relaxed);
            } else if CStr::from_ptr(name).to_bytes().starts_with(b"cuStreamBegin") {
                // Captures that begin through a function of a later driver would not be seen.
                captures::note_unseen();
            }
        }
    }
    result
}

fn is_main_copy(name: &CStr) -> bool {
    [c"cuMemcpyHtoD", c"cuMemcpyDtoH", c"cuMemcpyHtoDAsync", c"cuMemcpyDtoHAsync"].contains(&name)
}

driver_hooks! {
    fn cuGetProcAddress(name: *const c_char, answer: *mut *mut c_void, version: c_int, flags: u64) [driver] {
        replace_answer(driver(), name, answer, version)
    }
    fn cuGetProcAddress_v2(
        name: *const c_char, answer: *mut *mut c_void, version: c_int, flags: u64,
        status: *mut CUdriverProcAddressQueryResult,
    ) [driver] {
        replace_answer(driver(), name, answer, version)
    }
}
