//! What the host was running during an idle gap.

use busway_data::{
    Intervals,
    stacks::{Frame, FrameId, FrameKind, Sample, Site},
    trace::{Activity, Call, CallKind, Trace},
};

use super::{
    gaps::Cause,
    samples::GapSamples,
    tasks::{self, HostTask},
};

pub struct Host<'a> {
    trace: &'a Trace,
    /// Where there are samples, they take the place of the ranges.
    samples: Option<GapSamples<'a>>,
    tasks: Vec<Option<Cause>>,
    sites: Vec<Site>,
    /// Whether each thread launches kernels.
    launches: Vec<bool>,
    has_no_launches: bool,
    main_thread: u32,
}

impl<'a> Host<'a> {
    pub fn of(
        trace: &'a Trace,
        activities: &'a [&Activity],
        gaps: &Intervals,
        other_gpus: &Intervals,
    ) -> Self {
        let (threads, samples) = (&trace.stacks.threads, &trace.stacks.samples);
        let is_sampled = samples.iter().flatten().any(|sample| sample.frame.is_some());
        let mut launches = vec![false; threads.len()];
        for call in trace.calls.iter().filter(|call| call.kind == CallKind::Launch) {
            launches.get_mut(call.thread as usize).into_iter().for_each(|it| *it = true);
        }
        // Of the threads that launch kernels, the main one is inside some frame for the longest.
        let main_thread = (0..threads.len()).max_by_key(|&thread| {
            let sampled = samples.get(thread).into_iter().flatten().filter(|it| it.frame.is_some());
            let time = match is_sampled {
                true => sampled.count() as i64,
                false => threads[thread].iter().map(|span| span.end - span.start).sum(),
            };
            (launches[thread] && time > 0, time)
        });
        let main_thread = main_thread.unwrap_or(0) as u32;
        Self {
            trace,
            samples: is_sampled
                .then(|| GapSamples::new(outside_waits(trace, other_gpus), activities, gaps)),
            tasks: tasks::of_frames(trace),
            sites: trace.stacks.sites(),
            has_no_launches: !launches.contains(&true),
            launches,
            main_thread,
        }
    }

    /// Visits the stacks of the thread that makes `call`, from the gap's start to `until`. Where it
    /// has none, as autograd's thread between two backward passes, it is waiting for the main thread.
    pub fn stacks(
        &self,
        call: Option<&Call>,
        gap: [i64; 2],
        until: i64,
        mut visit: impl FnMut([i64; 2], Option<FrameId>),
    ) {
        // A thread that only copies works ahead, so the GPU is not waiting for what it does.
        let launches = |thread: &u32| {
            self.launches.get(*thread as usize) == Some(&true) || self.has_no_launches
        };
        let thread = call.map(|call| call.thread).filter(launches).unwrap_or(self.main_thread);
        self.visit_stacks_of(thread, gap, [gap[0], until], &mut |span, frame| match frame {
            // A native program's thread has no stack only where it could not be sampled.
            None if self.samples.is_some() && self.trace.framework.is_none() => visit(span, None),
            Some(_) => visit(span, frame),
            None => self.visit_stacks_of(self.main_thread, gap, span, &mut visit),
        });
    }

    /// Visits a part of a gap in order, with the thread's stack where it has one.
    fn visit_stacks_of(
        &self,
        thread: u32,
        gap: [i64; 2],
        [mut now, end]: [i64; 2],
        visit: &mut impl FnMut([i64; 2], Option<FrameId>),
    ) {
        if let Some(samples) = self.samples.as_ref().filter(|_| now < end) {
            return samples.visit(thread, gap, [now, end], visit);
        }
        for span in self.trace.stacks.during(thread, [now, end]).filter(|it| it.start < it.end) {
            if now < span.start {
                visit([now, span.start], None);
            }
            visit([span.start, span.end], Some(span.frame));
            now = span.end;
        }
        if now < end {
            visit([now, end], None);
        }
    }

    pub fn cause(&self, frame: Option<FrameId>, is_launch: bool) -> Cause {
        let frame = frame.map(|frame| frame as usize);
        let is_operator = |frame: usize| {
            let Frame { name, kind, .. } = self.trace.stacks.frames[frame];
            kind != FrameKind::Range && self.trace.name(name).starts_with("aten::")
        };
        match frame.and_then(|frame| self.tasks[frame]) {
            Some(task) => task,
            None if is_launch => Cause::Launches,
            None if frame.is_none_or(|frame| self.sites[frame].is_only_a_range()) => Cause::Unknown,
            None if frame.is_some_and(is_operator) => Cause::HostWork(HostTask::Operators),
            None => Cause::HostWork(HostTask::Other),
        }
    }
}

/// Each thread's samples, without those in which it was waiting for this GPU.
fn outside_waits(trace: &Trace, other_gpus: &Intervals) -> Vec<Vec<Sample>> {
    let mut waits = vec![Vec::new(); trace.stacks.samples.len()];
    for call in trace.calls.iter().filter(|call| call.kind == CallKind::Sync) {
        waits
            .get_mut(call.thread as usize)
            .into_iter()
            .for_each(|it| it.push([call.start, call.end]));
    }
    let outside = |(samples, waits): (&Vec<Sample>, Vec<_>)| {
        let waits = Intervals::from_iter(waits);
        let is_kept = |it: &&Sample| !waits.contains(it.time) || other_gpus.contains(it.time);
        samples.iter().filter(is_kept).copied().collect()
    };
    trace.stacks.samples.iter().zip(waits).map(outside).collect()
}
