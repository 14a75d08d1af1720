//! Detects a forked child, which has none of its parent's threads and cannot use CUDA.

use std::sync::atomic::{AtomicBool, Ordering::*};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// Call before starting a thread, taking a lock or making a CUDA object, which a later `fork` would
/// leave unusable. A child that was forked before this is free to make its own.
pub fn watch() {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    extern "C" fn in_child() {
        IS_CHILD.store(true, Relaxed);
    }
    // Racing threads each register, so that none goes on before a handler is in place.
    if !IS_WATCHING.load(Acquire) {
        // SAFETY: the handler only stores to an atomic, and glibc drops it if its library is unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        IS_WATCHING.store(true, Release);
    }
}

/// Whether this process was forked after [`watch`].
#[inline]
pub fn is_child() -> bool {
    IS_CHILD.load(Relaxed)
}
