//! The clock that every timestamp in a recording is taken from, and a thread's CPU time.

use rustix::time::{ClockId, clock_gettime};

/// Returns `CLOCK_MONOTONIC` in nanoseconds. Every process shares that clock, and it never steps.
#[inline]
pub fn now() -> i64 {
    nanoseconds(ClockId::Monotonic)
}

pub fn thread_cpu_time() -> i64 {
    nanoseconds(ClockId::ThreadCPUTime)
}

#[inline]
fn nanoseconds(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}
