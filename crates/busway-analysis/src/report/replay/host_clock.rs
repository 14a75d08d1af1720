//! The host's clock in a replay.

use crate::report::copy_calls::MAX_DISPATCH_GAP;

/// Models the host as one thread, whose clock is ahead of the trace's by `shift`.
pub struct HostClock {
    pub shift: i64,
    /// The time that the simulation has reached, on the trace's clock.
    at: i64,
    overhead: f64,
}

impl HostClock {
    pub fn new(overhead: f64) -> Self {
        Self { shift: 0, at: i64::MIN, overhead }
    }

    pub fn work_until(&mut self, time: i64) {
        let spent = time.saturating_sub(self.at);
        if (0..=2 * MAX_DISPATCH_GAP).contains(&spent) {
            self.shift -= (spent as f64 * self.overhead) as i64;
        }
        self.at = self.at.max(time);
    }

    pub fn skip_until(&mut self, time: i64) {
        if self.at != i64::MIN && time > self.at {
            self.shift -= time - self.at;
        }
        self.at = self.at.max(time);
    }

    /// Makes the call that ran from `start` to `end` return at `returns`, and last at least
    /// `least`.
    pub fn wait(&mut self, start: i64, end: i64, returns: i64, least: i64) {
        self.work_until(start);
        self.shift = returns.max(start + self.shift + least) - end;
        self.at = self.at.max(end);
    }
}
