//! Waiting without a wake-up: spinning, then yielding, then sleeping.

use std::{
    hint, thread,
    time::{Duration, Instant},
};

/// Paces a caller with nothing to do. What it waits for is usually microseconds away, but may be a
/// worker that needs this very core, or another thread's kernel on the same stream.
#[derive(Default)]
pub struct Backoff {
    idle_since: Option<Instant>,
}

impl Backoff {
    const SPIN: Duration = Duration::from_micros(100);
    const YIELD: Duration = Duration::from_millis(2);
    const SLEEP: rustix::thread::Timespec = rustix::thread::Timespec { tv_sec: 0, tv_nsec: 50_000 };

    pub fn idle_time(&self) -> Duration {
        self.idle_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn pause_unless(&mut self, progressed: bool) {
        if progressed {
            self.idle_since = None;
            return;
        }
        match self.idle_since.get_or_insert_with(Instant::now).elapsed() {
            idle if idle < Self::SPIN => hint::spin_loop(),
            idle if idle < Self::YIELD => thread::yield_now(),
            // This avoids libc's sleep, which is a cancellation point.
            _ => drop(rustix::thread::nanosleep(&Self::SLEEP)),
        }
    }
}
