//! Keeps a hook's work from reaching the program through `errno`, thread cancellation or a panic.

use std::{
    ffi::c_int,
    panic::{self, AssertUnwindSafe},
};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
}

/// Runs our part of a hook. Gives `None` if it panicked. Safe in a signal handler.
pub fn hook_guard<T>(work: impl FnOnce() -> T) -> Option<T> {
    let mut cancel_state = 0;
    // SAFETY: `errno` and the cancel state belong to this thread, and both are put back.
    unsafe {
        let errno = libc::__errno_location().read();
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state);
        let result = panic::catch_unwind(AssertUnwindSafe(work));
        pthread_setcancelstate(cancel_state, &mut cancel_state);
        libc::__errno_location().write(errno);
        result.ok()
    }
}
