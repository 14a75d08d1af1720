//! Repeats a measurement until its noise is low, by the host's clock and by the GPU's.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::{Duration, Instant},
};

use busway::cuda::{Event, StreamRef, call};
use busway_data::{Nanos, stats::Timing};

use super::error::Outcome;

const QUIET_SPREAD: f64 = 0.01;
const LEAST_TIME: Duration = Duration::from_millis(4);
/// Beside work this long, the cost of calling and of events is under a thousandth.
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

/// Five samples with a quiet spread are enough; so are three, once the time is up.
fn until_quiet<const N: usize>(
    mut take: impl FnMut() -> Outcome<[Duration; N]>,
) -> Outcome<[Timing; N]> {
    let (started, mut series) = (Instant::now(), [const { Vec::new() }; N]);
    loop {
        let sample = take()?;
        series.iter_mut().zip(sample).for_each(|(series, time)| series.push(time.into()));
        let (count, spent) = (series[0].len(), started.elapsed());
        if count >= 3 && spent >= LEAST_TIME {
            let timings =
                series.each_ref().map(|series| Timing::of(series).expect("there are samples"));
            let budget = Duration::from_millis(if sample[0] < LONG { 20 } else { 150 });
            if spent >= budget || (count >= 5 && timings[0].spread <= QUIET_SPREAD) {
                return Ok(timings);
            }
        }
    }
}

/// For work that the host does. `sample` times its own part with [`timed`].
pub fn on_host(mut sample: impl FnMut() -> Outcome<Duration>) -> Outcome<Times> {
    sample()?;
    until_quiet(|| sample().map(|time| [time])).map(|[wall]| Times { wall, on_gpu: None })
}

pub fn timed(work: impl FnOnce() -> Outcome) -> Outcome<Duration> {
    let started = Instant::now();
    work().map(|()| started.elapsed())
}

/// Times work on a stream of the current context.
pub struct Stopwatch<'a> {
    pub stream: StreamRef<'a>,
    /// A word of pinned memory, on which the stream can be held while work is queued.
    pub gate: &'a AtomicU32,
}

impl Stopwatch<'_> {
    /// For `work` that can be queued many times over without blocking.
    pub fn queued(&self, work: impl Fn() -> Outcome) -> Outcome<Times> {
        self.finish(&work)?;
        let once = timed(|| self.finish(&work))?;
        if once >= LONG {
            return self.together(|| Ok(()), work);
        }
        let [wall] = until_quiet(|| timed(|| self.finish(&work)).map(|time| [time]))?;
        let repeats = (LONG.as_nanos() / once.as_nanos().max(1)).clamp(1, 16) as u32;
        let [on_gpu] = until_quiet(|| {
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

    /// For `work` that may block, or that needs an untimed `prepare` before each run.
    pub fn blocking(
        &self,
        prepare: impl Fn() -> Outcome,
        work: impl Fn() -> Outcome,
    ) -> Outcome<Times> {
        prepare()?;
        let once = timed(|| self.finish(&work))?;
        let mut times = self.together(&prepare, &work)?;
        if once < LONG {
            [times.wall] = until_quiet(|| {
                prepare().and_then(|()| timed(|| self.finish(&work))).map(|time| [time])
            })?;
        }
        Ok(times)
    }

    fn together(
        &self,
        prepare: impl Fn() -> Outcome,
        work: impl Fn() -> Outcome,
    ) -> Outcome<Times> {
        let [on_gpu, wall] = until_quiet(|| {
            prepare()?;
            let (events, started) = (events()?, Instant::now());
            self.between(&events, &work)?;
            Ok([self.elapsed(&events)?, started.elapsed()])
        })?;
        Ok(Times { wall, on_gpu: Some(on_gpu) })
    }

    fn finish(&self, work: impl Fn() -> Outcome) -> Outcome {
        work()?;
        Ok(self.stream.synchronize()?)
    }

    fn between(&self, [start, end]: &[Event; 2], work: impl FnOnce() -> Outcome) -> Outcome {
        start.record(self.stream)?;
        work()?;
        Ok(end.record(self.stream)?)
    }

    fn elapsed(&self, [start, end]: &[Event; 2]) -> Outcome<Duration> {
        self.stream.synchronize()?;
        Ok(end.since(start)?)
    }
}

fn events() -> Outcome<[Event; 2]> {
    // SAFETY: the current context outlives the sample.
    Ok(unsafe { [Event::timed()?, Event::timed()?] })
}
