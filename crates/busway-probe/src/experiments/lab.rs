//! The GPU on which the experiments run, and the timing of their steps.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use busway::cuda::{PrimaryContext, StreamRef, call};
use busway_data::{
    measurement::{Failure, Key},
    stats::Timing,
};

use crate::{
    bench::error::{Outcome, Problem},
    plan::Progress,
};

/// One GPU, with its context current.
pub struct Lab<'a> {
    pub gpu: usize,
    pub context: &'a PrimaryContext,
    pub streams: [StreamRef<'a>; 2],
    /// Bytes.
    pub host_memory: usize,
    pub progress: Progress<'a>,
    pub failures: RefCell<Vec<Failure>>,
}

pub fn failure(case: &str, gpu: usize, Problem { cause, reason }: Problem) -> Failure {
    Failure { key: Key::new(case, Some(gpu)), cause, reason }
}

impl Lab<'_> {
    /// Lists the case if it fails.
    pub fn attempt<T>(&self, case: &str, work: impl FnOnce() -> Outcome<T>) -> Option<T> {
        work()
            .map_err(|problem| self.failures.borrow_mut().push(failure(case, self.gpu, problem)))
            .ok()
    }

    /// Between any two kinds of memory.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize, stream: usize) -> Outcome {
        // SAFETY: passed on from the caller.
        Ok(unsafe { call!(cuMemcpyAsync(to, from, len, self.streams[stream].as_raw())) }?)
    }

    /// Until both streams are idle, which they are after an error too.
    pub fn time(&self, work: impl FnOnce() -> Outcome) -> Outcome<Duration> {
        let started = Instant::now();
        let (worked, waited) = (work(), self.streams.map(StreamRef::synchronize));
        let time = started.elapsed();
        worked?;
        waited.into_iter().try_for_each(|waited| Ok(waited?)).map(|()| time)
    }
}

/// After a warm-up, from three samples to thirty, as fit in a fifth of a second.
pub fn sample<const N: usize>(
    mut take: impl FnMut() -> Outcome<[Duration; N]>,
) -> Outcome<[Timing; N]> {
    take()?;
    let (started, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < 3
        || (samples.len() < 30 && started.elapsed() < Duration::from_millis(200))
    {
        samples.push(take()?);
    }
    Ok(summarise(&samples))
}

pub fn summarise<const N: usize>(samples: &[[Duration; N]]) -> [Timing; N] {
    std::array::from_fn(|part| {
        let times: Vec<_> = samples.iter().map(|sample| sample[part].into()).collect();
        Timing::of(&times).expect("there are samples")
    })
}
