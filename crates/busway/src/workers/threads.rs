//! Starts worker threads so that the program around them does not notice.

use std::{mem::MaybeUninit, ptr, thread};

use super::Workers;
use crate::host::{self, Cpus, NumaNode};

/// More threads than this only queue for the memory controller.
const MAX_THREADS: usize = 16;

pub fn start(node: Option<NumaNode>) -> &'static Workers {
    // New threads inherit the mask, so none ever runs with a signal unblocked.
    let _blocked = BlockedSignals::new();
    let (cpus, threads) =
        placement(Cpus::at_start(), node.map(|node| node.cpus), host::fair_share());
    spawn(cpus, threads, node)
}

pub fn spawn(cpus: Cpus, threads: usize, node: Option<NumaNode>) -> &'static Workers {
    let workers: &'static Workers = Box::leak(Box::new(Workers::new(threads, node)));
    for _ in 1..threads {
        // A thread that cannot start leaves its share to the others.
        let _ = thread::Builder::new().name("busway".to_owned()).spawn(move || {
            cpus.confine_this_thread();
            workers.work_forever()
        });
    }
    workers
}

/// The cores that workers run on, and how many threads copy, the caller included.
fn placement(allowed: Cpus, near: Option<Cpus>, fair_share: usize) -> (Cpus, usize) {
    let wanted = allowed.count().min(fair_share).clamp(1, MAX_THREADS);
    // A near core copies about twice as fast as a far one.
    let cpus =
        near.map(|near| allowed.intersection(&near)).filter(|near| 2 * near.count() >= wanted);
    cpus.map_or((allowed, wanted), |cpus| (cpus, wanted.min(cpus.count())))
}

/// Blocks this thread's signals, so that a worker never takes one meant for the program. Faults
/// stay unblocked: guard-page handlers must run on the thread that faults.
struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    fn new() -> Self {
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
        // SAFETY: restores the mask that `new` saved.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_follow_affinity_share_and_node() {
        let cpus = |list| Cpus::parse(list).unwrap();
        let place =
            |allowed, near: Option<_>, share| placement(cpus(allowed), near.map(cpus), share);
        assert_eq!(place("0-127", Some("64-127"), 128), (cpus("64-127"), 16));
        assert_eq!(place("0-15", Some("8-15"), 16), (cpus("8-15"), 8));
        assert_eq!(place("0-127", None, 3), (cpus("0-127"), 3));
        assert_eq!(place("2-3", None, 128), (cpus("2-3"), 2));
        assert_eq!(place("0-8", Some("8-15"), 16), (cpus("0-8"), 9), "too few near cores");
        assert_eq!(place("", None, 16).1, 1, "affinity unknown");
    }
}
