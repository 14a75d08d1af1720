//! Two of the ways to the driver: `cuGetProcAddress` and direct linking. The third is `dlsym`.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use busway_cuda::{
    driver,
    sys::{CUdriverProcAddressQueryResult, CUresult},
};

use super::dlsym;
use crate::{guard, tally};

/// Before CUDA 3.2 sizes had 32 bits, and those functions are not ours to know.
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
            && let Ok(api) = driver::load()
        {
            if let Some(hook) = super::hook_for(api, *answer as usize) {
                *answer = hook as *mut c_void;
            } else if version >= OLDEST_HOOKED_VERSION && is_main_copy(CStr::from_ptr(name)) {
                guard::unnoticed(tally::join);
                tally::current().unknown_entry_points.fetch_add(1, Relaxed);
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

/// Where one of our exported symbols sends its callers.
pub struct ExportTarget(AtomicUsize);

impl ExportTarget {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// Our `hook`, unless another preloaded library, such as a GPU-sharing shim, stands between us
    /// and the driver: going around that one would break it. `name` ends in a NUL.
    #[inline]
    pub fn get(&self, name: &str, hook: usize) -> usize {
        match self.0.load(Relaxed) {
            0 => self.resolve(name, hook),
            target => target,
        }
    }

    #[cold]
    fn resolve(&self, name: &str, hook: usize) -> usize {
        let other_library = guard::unnoticed(|| {
            // A directly linked program's `cuInit` goes past us.
            tally::join();
            if !name.starts_with("cuGetProcAddress") {
                tally::count_this_process();
            }
            let next = dlsym::next_definition(CStr::from_bytes_with_nul(name.as_bytes()).ok()?)?;
            driver::load().ok().and_then(|api| super::hook_for(api, next)).is_none().then_some(next)
        });
        let target = other_library.flatten().unwrap_or(hook);
        self.0.store(target, Relaxed);
        target
    }
}
