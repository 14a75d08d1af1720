//! Starts worker threads so that the program around them does not notice.

use std::thread::{self, Thread};

use crate::{BlockedSignals, Cpus};

/// More threads than this gain nothing, since memory bandwidth is the limit.
const MAX_THREADS: usize = 16;

pub fn spawn(count: usize, cpus: Cpus, work: impl Fn() + Copy + Send + 'static) {
    for _ in 0..count {
        // A thread that cannot start leaves its share to the others.
        spawn_with_signals_blocked("busway", cpus, work);
    }
}

/// Starts a thread on these cores that takes no signal meant for the program.
pub fn spawn_with_signals_blocked(
    name: &str,
    cpus: Cpus,
    work: impl FnOnce() + Send + 'static,
) -> Option<Thread> {
    // A new thread inherits the mask.
    let _blocked = BlockedSignals::on_this_thread();
    let thread = thread::Builder::new().name(name.to_owned()).spawn(move || {
        cpus.confine_this_thread();
        work();
    });
    Some(thread.ok()?.thread().clone())
}

/// The cores that workers run on, and how many threads copy, the caller included.
pub fn placement(allowed: Cpus, near: Option<Cpus>, fair_share: usize) -> (Cpus, usize) {
    let wanted = allowed.count().min(fair_share).clamp(1, MAX_THREADS);
    // A core on the GPU's NUMA node copies about twice as fast as a remote core.
    let cpus =
        near.map(|near| allowed.intersection(&near)).filter(|near| 2 * near.count() >= wanted);
    cpus.map_or((allowed, wanted), |cpus| (cpus, wanted.min(cpus.count())))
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
