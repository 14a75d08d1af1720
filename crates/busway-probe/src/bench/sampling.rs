//! Repeats a measurement until its noise is low, by the host's clock and by the GPU's.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::{Duration, Instant},
};

use busway::cuda::{Event, StreamRef, call};
use busway_data::{Nanos, stats::Timing};

use super::error::CaseResult;

const STABLE_SPREAD: f64 = 0.01;
const MIN_TIME: Duration = Duration::from_millis(4);
/// For work this long, the overhead of calls and events is under 0.1%.
const LONG: Duration = Duration::from_millis(3);

#[derive(Debug, Clone, Copy)]
pub struct Times {
    pub wall: Timing,
    pub on_gpu: Option<Timing>,
}

impl Times {
    /// The times of one of `count` steps that ran in turn.
    pub fn each_of(self, count: usize) -> Self {
        let each =
            |timing: Timing| Timing { median: Nanos(timing.median.0 / count as u64), ..timing };
        Self { wall: each(self.wall), on_gpu: self.on_gpu.map(each) }
    }
}

/// Stops after five samples with a small spread, or after three once the time budget is spent.
fn sample_until_stable<const N: usize>(
    mut take: impl FnMut() -> CaseResult<[Duration; N]>,
) -> CaseResult<[Timing; N]> {
    let (started, mut series) = (Instant::now(), [const { Vec::new() }; N]);
    loop {
        let sample = take()?;
        series.iter_mut().zip(sample).for_each(|(series, time)| series.push(time.into()));
        let (count, spent) = (series[0].len(), started.elapsed());
        if count >= 3 && spent >= MIN_TIME {
            let timings =
                series.each_ref().map(|series| Timing::of(series).expect("there are samples"));
            let budget = Duration::from_millis(if sample[0] < LONG { 20 } else { 150 });
            if spent >= budget || (count >= 5 && timings[0].spread <= STABLE_SPREAD) {
                return Ok(timings);
            }
        }
    }
}

/// Measures work on the host. `sample` times its own part with [`timed`].
pub fn on_host(mut sample: impl FnMut() -> CaseResult<Duration>) -> CaseResult<Times> {
    sample()?;
    sample_until_stable(|| sample().map(|time| [time])).map(|[wall]| Times { wall, on_gpu: None })
}

pub fn timed(work: impl FnOnce() -> CaseResult) -> CaseResult<Duration> {
    let started = Instant::now();
    work().map(|()| started.elapsed())
}

/// Times work on a stream of the current context.
pub struct StreamTimer<'a> {
    pub stream: StreamRef<'a>,
    /// A word of pinned memory, on which the stream can be held while work is queued.
    pub gate: &'a AtomicU32,
}

impl StreamTimer<'_> {
    /// Times `work` that can be queued many times without blocking.
    pub fn queued(&self, work: impl Fn() -> CaseResult) -> CaseResult<Times> {
        self.finish(&work)?;
        let once = timed(|| self.finish(&work))?;
        if once >= LONG {
            return self.together(|| Ok(()), work);
        }
        let [wall] = sample_until_stable(|| timed(|| self.finish(&work)).map(|time| [time]))?;
        let repeats = (LONG.as_nanos() / once.as_nanos().max(1)).clamp(1, 16) as u32;
        let [on_gpu] = sample_until_stable(|| {
            let events = events()?;
            self.gate.store(0, SeqCst);
            // SAFETY: the gate is pinned, and opens below. Where a platform cannot wait on memory,
            // the gaps between calls are timed too.
            let _ = unsafe {
                call!(cuStreamWaitValue32_v2(self.stream.as_raw(), self.gate.as_ptr() as u64, 1, 0))
            };
            let queued = self.between(&events, || (0..repeats).try_for_each(|_| work()));
            self.gate.store(1, SeqCst);
            queued.and_then(|()| Ok([self.elapsed(&events)? / repeats]))
        })?;
        Ok(Times { wall, on_gpu: Some(on_gpu) })
    }

    /// Times `work` that may block, or that needs an untimed `prepare` before each run.
    pub fn blocking(
        &self,
        prepare: impl Fn() -> CaseResult,
        work: impl Fn() -> CaseResult,
    ) -> CaseResult<Times> {
        prepare()?;
        let once = timed(|| self.finish(&work))?;
        let mut times = self.together(&prepare, &work)?;
        if once < LONG {
            [times.wall] = sample_until_stable(|| {
                prepare().and_then(|()| timed(|| self.finish(&work))).map(|time| [time])
            })?;
        }
        Ok(times)
    }

    fn together(
        &self,
        prepare: impl Fn() -> CaseResult,
        work: impl Fn() -> CaseResult,
    ) -> CaseResult<Times> {
        let [on_gpu, wall] = sample_until_stable(|| {
            prepare()?;
            let (events, started) = (events()?, Instant::now());
            self.between(&events, &work)?;
            Ok([self.elapsed(&events)?, started.elapsed()])
        })?;
        Ok(Times { wall, on_gpu: Some(on_gpu) })
    }

    fn finish(&self, work: impl Fn() -> CaseResult) -> CaseResult {
        work()?;
        Ok(self.stream.synchronize()?)
    }

    fn between(&self, [start, end]: &[Event; 2], work: impl FnOnce() -> CaseResult) -> CaseResult {
        start.record(self.stream)?;
        work()?;
        Ok(end.record(self.stream)?)
    }

    fn elapsed(&self, [start, end]: &[Event; 2]) -> CaseResult<Duration> {
        self.stream.synchronize()?;
        Ok(end.since(start)?)
    }
}

fn events() -> CaseResult<[Event; 2]> {
    // SAFETY: the current context outlives the sample.
    Ok(unsafe { [Event::timed()?, Event::timed()?] })
}
