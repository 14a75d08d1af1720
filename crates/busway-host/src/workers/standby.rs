//! A few workers that spin between the copies of a run, each of which is too short to wake them for.

use std::{
    hint,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

/// It has its own cache line, since spinning workers read it.
#[repr(align(128))]
pub struct Standby {
    origin: Instant,
    /// Nanoseconds from the origin.
    until: AtomicU64,
    wanted: AtomicUsize,
    serving: AtomicUsize,
}

impl Standby {
    pub fn new() -> Self {
        Self { origin: Instant::now(), until: 0.into(), wanted: 0.into(), serving: 0.into() }
    }

    fn now(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }

    pub fn request(&self, workers: usize, time: Duration) {
        self.wanted.store(workers, Relaxed);
        self.until.store(self.now() + time.as_nanos() as u64, Relaxed);
    }

    /// How many workers are on standby.
    pub fn workers(&self) -> usize {
        self.serving.load(Relaxed)
    }

    /// If one more worker is wanted, runs tasks until the request expires.
    pub fn serve(&self, run_task: impl Fn() -> bool) {
        let is_requested = || self.now() < self.until.load(Relaxed);
        let join = |serving| (serving < self.wanted.load(Relaxed)).then_some(serving + 1);
        if is_requested() && self.serving.fetch_update(Relaxed, Relaxed, join).is_ok() {
            while run_task() || is_requested() {
                hint::spin_loop();
            }
            self.serving.fetch_sub(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn only_the_wanted_workers_serve_and_only_until_the_request_expires() {
        let (standby, polls) = (Standby::new(), Cell::new(0));
        standby.serve(|| unreachable!("nothing was requested"));
        standby.request(1, Duration::from_secs(60));
        standby.serve(|| {
            standby.serve(|| unreachable!("one worker is enough"));
            assert_eq!(standby.workers(), 1);
            if polls.replace(polls.get() + 1) == 9 {
                standby.request(1, Duration::ZERO);
            }
            false
        });
        assert_eq!((polls.get(), standby.workers()), (10, 0));
    }
}
