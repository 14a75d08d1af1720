//! Keeps the program's signals away from a thread.

use std::{mem::MaybeUninit, ptr};

/// Blocks this thread's signals until dropped. SIGSEGV and SIGBUS stay unblocked, since the kernel
/// kills a process whose thread faults with them blocked.
pub struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    pub fn on_this_thread() -> Self {
        let (mut blocked, mut previous) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both sets are locals, and an all-zero set is valid.
        unsafe {
            libc::sigfillset(blocked.as_mut_ptr());
            libc::sigdelset(blocked.as_mut_ptr(), libc::SIGSEGV);
            libc::sigdelset(blocked.as_mut_ptr(), libc::SIGBUS);
            libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), previous.as_mut_ptr());
            Self(previous.assume_init())
        }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: restores the mask that was saved.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}
