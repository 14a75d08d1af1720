//! The workload's side of `benchmarks/run.py`'s protocol.

use std::{
    io,
    time::{Duration, Instant},
};

/// Answers each line `CASE BYTES` on stdin with the seconds that the case took.
pub fn serve(mut time_case: impl FnMut(&str, usize) -> Duration) {
    for line in io::stdin().lines().map_while(Result::ok) {
        let (case, len) = line.split_once(' ').expect("a case and a size");
        println!("{}", time_case(case, len.parse().expect("a size")).as_secs_f64());
    }
}

pub fn timed(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}
