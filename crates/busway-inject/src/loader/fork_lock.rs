//! Keeps `fork` from copying the process while we hold the loader's lock on its list of modules.
//!
//! glibc does not release that lock in the child, whose next `dlopen` would wait for ever.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use rustix::thread::{Timespec, nanosleep};

static READERS: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Call at load. Handlers that are registered first are the last to run before a `fork`.
pub fn register() {
    extern "C" fn before() {
        FORKS.fetch_add(1, SeqCst);
        wait_until(|| READERS.load(SeqCst) == 0);
    }
    extern "C" fn in_parent() {
        FORKS.fetch_sub(1, SeqCst);
    }
    extern "C" fn in_child() {
        FORKS.store(0, SeqCst);
        READERS.store(0, SeqCst);
    }
    // SAFETY: the handlers use only atomics and a sleep, and this library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// Runs `read` while no other thread forks.
pub fn with_fork_blocked<T>(read: impl FnOnce() -> T) -> T {
    let enter = || {
        READERS.fetch_add(1, SeqCst);
        let is_free = FORKS.load(SeqCst) == 0;
        if !is_free {
            leave();
        }
        is_free
    };
    let has_entered = wait_until(enter);
    let result = read();
    if has_entered {
        leave();
    }
    result
}

/// The count is zero already if a signal handler forked during `read`.
fn leave() {
    let _ = READERS.fetch_update(SeqCst, SeqCst, |readers| readers.checked_sub(1));
}

/// Gives up after about a second, since a signal handler may have interrupted the other side.
fn wait_until(mut is_ready: impl FnMut() -> bool) -> bool {
    (0..10_000).any(|_| {
        is_ready() || {
            let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 50_000 });
            false
        }
    })
}
