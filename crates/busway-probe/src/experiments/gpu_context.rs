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
    bench::error::{CaseError, CaseResult},
    plan::Progress,
};

/// One GPU, with its context current.
pub struct GpuContext<'a> {
    pub gpu: usize,
    pub context: &'a PrimaryContext,
    pub streams: [StreamRef<'a>; 2],
    /// The available host memory, in bytes.
    pub host_memory: usize,
    pub progress: Progress<'a>,
    pub failures: RefCell<Vec<Failure>>,
}

pub fn failure(case: &str, gpu: usize, CaseError { cause, reason }: CaseError) -> Failure {
    Failure { key: Key::new(case, Some(gpu)), cause, reason }
}

impl GpuContext<'_> {
    /// Runs `work`, and records the case's failure if it fails.
    pub fn attempt<T>(&self, case: &str, work: impl FnOnce() -> CaseResult<T>) -> Option<T> {
        work()
            .map_err(|case_error| {
                self.failures.borrow_mut().push(failure(case, self.gpu, case_error))
            })
            .ok()
    }

    /// Queues a copy between any two kinds of memory.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize, stream: usize) -> CaseResult {
        // SAFETY: passed on from the caller.
        Ok(unsafe { call!(cuMemcpyAsync(to, from, len, self.streams[stream].as_raw())) }?)
    }

    /// Times `work` until both streams are idle. It waits for them after an error too.
    pub fn time(&self, work: impl FnOnce() -> CaseResult) -> CaseResult<Duration> {
        let started = Instant::now();
        let (worked, waited) = (work(), self.streams.map(StreamRef::synchronize));
        let time = started.elapsed();
        worked?;
        waited.into_iter().try_for_each(|waited| Ok(waited?)).map(|()| time)
    }
}

/// Takes a warm-up and then 3 to 30 samples, as many as fit in 200 ms.
pub fn sample<const N: usize>(
    mut take: impl FnMut() -> CaseResult<[Duration; N]>,
) -> CaseResult<[Timing; N]> {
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
