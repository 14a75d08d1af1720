//! Gives each part of a GPU's idle time a cause and a stack.

use busway_data::{
    Intervals,
    stacks::{Frame, FrameId, FrameKind, Site},
    trace::{Activity, Call, CallKind, Name, Trace},
};
use serde::Serialize;

use super::tasks::{self, HostTask, Loading};
use crate::report::copy_calls::MAX_DISPATCH_GAP;

/// A framework issues its next operator within this time, even under a profiler.
const MAX_LAUNCH_INTERVAL: i64 = 500_000;
/// Fewer calls than this are set-up, not churn.
const MIN_CHURN_CALLS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    DataLoading(Loading),
    HostWork(HostTask),
    Launches,
    /// The next work had been launched, and the GPU did not start it.
    Queued,
    Unknown,
}

/// Idle time with one cause and one stack.
#[derive(Debug, Clone, Copy)]
pub struct Gap {
    pub span: [i64; 2],
    pub cause: Cause,
    pub frame: Option<FrameId>,
    /// The site of the work that came next.
    pub next_site: Option<Name>,
}

/// The idle time by its cause. Pinning and allocation are left out where they are findings.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct IdleTime {
    pub data_loading_ns: i64,
    pub launch_bound_ns: i64,
    pub host_work_ns: i64,
    pub gpu_shared_ns: i64,
    pub unknown_ns: i64,
}

impl Gap {
    pub fn duration(&self) -> i64 {
        self.span[1] - self.span[0]
    }
}

impl IdleTime {
    pub fn of(gaps: &[Gap]) -> Self {
        let mut time = Self::default();
        for gap in gaps {
            *match gap.cause {
                Cause::DataLoading(_) => &mut time.data_loading_ns,
                Cause::HostWork(_) => &mut time.host_work_ns,
                Cause::Launches => &mut time.launch_bound_ns,
                Cause::Queued => &mut time.gpu_shared_ns,
                Cause::Unknown => &mut time.unknown_ns,
            } += gap.duration();
        }
        time
    }
}

/// The calls of one kind while `activities` ran, or none if they are too few to be churn.
pub fn churning_calls(
    trace: &Trace,
    activities: &[Activity],
    is_of_kind: fn(CallKind) -> bool,
) -> Vec<Call> {
    let last_end = activities.iter().map(|activity| activity.end).max().unwrap_or(0);
    let span = activities.first().map_or(0, |first| first.start)..last_end;
    let is_wanted = |call: &&Call| is_of_kind(call.kind) && span.contains(&call.start);
    let calls = Vec::from_iter(trace.calls.iter().filter(is_wanted).copied());
    if calls.len() < MIN_CHURN_CALLS { Vec::new() } else { calls }
}

/// Divides the time in which `device` was `waiting` by cause. Time in repeated pinning or allocation
/// is left out, since those have findings of their own.
pub fn explain(trace: &Trace, steady: &[Activity], device: u32, waiting: &Intervals) -> Vec<Gap> {
    let churn = [CallKind::is_pinning, |kind| kind == CallKind::Allocate]
        .map(|is_of_kind| churning_calls(trace, steady, is_of_kind));
    let churn = churn.iter().flatten().map(|call| [call.start, call.end]).collect();
    let (own, others): (Vec<&Activity>, Vec<_>) = steady.iter().partition(|it| it.device == device);
    let others: Intervals = others.iter().map(|other| [other.start, other.end]).collect();
    let for_other_gpu = Cause::HostWork(HostTask::WaitingForOtherGpu);
    let syncs =
        trace.calls.iter().filter(|call| call.kind == CallKind::Sync && !others.0.is_empty());
    let syncs: Intervals = syncs.map(|call| [call.start, call.end]).collect();
    let (host, skew) = (Host::of(trace), clock_skew(trace, &own));

    let mut gaps = Vec::new();
    for [start, end] in waiting.without(&churn).0 {
        let index = own.partition_point(|activity| activity.start < end);
        let (next, previous) = (own.get(index), index.checked_sub(1).map(|index| own[index]));
        let call = next.and_then(|next| trace.call_of(next));
        let next_site = next.filter(|_| call.is_some()).and_then(|next| next.site);
        let queued = call.map_or(end, |call| call.end.saturating_add(skew).max(start));
        let queued = if end - queued > MAX_DISPATCH_GAP { queued } else { end };
        let is_launch = next.zip(previous).is_some_and(|(next, previous)| {
            next.transfer().is_none() && next.start - previous.start <= MAX_LAUNCH_INTERVAL
        });
        host.stacks(call, [start, queued], |span, frame| {
            let middle = span[0].midpoint(span[1]);
            let waits = syncs.contains(middle) && others.contains(middle);
            let cause = if waits { for_other_gpu } else { host.cause(frame, is_launch) };
            gaps.push(Gap { span, cause, frame, next_site });
        });
        if queued < end {
            let cause = if others.overlaps([queued, end]) { for_other_gpu } else { Cause::Queued };
            gaps.push(Gap { span: [queued, end], cause, frame: None, next_site });
        }
    }
    gaps
}

/// How much later the GPU's clock may be than the host's. Work that seems to start late after every
/// launch is not queued if it also seems to end after the calls that waited for it.
fn clock_skew(trace: &Trace, activities: &[&Activity]) -> i64 {
    let delays = activities.iter().filter_map(|it| Some(it.start - trace.call_of(it)?.start));
    let overruns = activities.iter().filter_map(|activity| {
        let wait = trace.calls.get(activity.call? as usize + 1)?;
        let has_blocked = wait.kind == CallKind::Sync && wait.end - wait.start > MAX_DISPATCH_GAP;
        has_blocked.then_some(activity.end - wait.end)
    });
    delays.chain(overruns).min().unwrap_or(0).max(0)
}

struct Host<'a> {
    trace: &'a Trace,
    tasks: Vec<Option<Cause>>,
    sites: Vec<Site>,
    /// Whether each thread launches kernels.
    launches: Vec<bool>,
    main_thread: u32,
}

impl<'a> Host<'a> {
    fn of(trace: &'a Trace) -> Self {
        let threads = &trace.stacks.threads;
        let mut launches = vec![false; threads.len()];
        for call in trace.calls.iter().filter(|call| call.kind == CallKind::Launch) {
            launches.get_mut(call.thread as usize).into_iter().for_each(|it| *it = true);
        }
        // Of the threads that launch kernels, the main one is inside some frame for the longest.
        let main_thread = (0..threads.len()).max_by_key(|&thread| {
            let time: i64 = threads[thread].iter().map(|span| span.end - span.start).sum();
            (launches[thread] && time > 0, time)
        });
        let main_thread = main_thread.unwrap_or(0) as u32;
        Self {
            trace,
            tasks: tasks::of_frames(trace),
            sites: trace.stacks.sites(),
            launches,
            main_thread,
        }
    }

    /// Visits the stacks of the thread that makes `call`. Where it has none, as autograd's thread
    /// between two backward passes, it is waiting for the main thread.
    fn stacks(
        &self,
        call: Option<&Call>,
        span: [i64; 2],
        mut visit: impl FnMut([i64; 2], Option<FrameId>),
    ) {
        // A thread that only copies works ahead, so the GPU is not waiting for what it does.
        let launches = |thread: &u32| self.launches.get(*thread as usize) == Some(&true);
        let thread = call.map(|call| call.thread).filter(launches).unwrap_or(self.main_thread);
        self.visit_stacks_of(thread, span, &mut |span, frame| match frame {
            Some(_) => visit(span, frame),
            None => self.visit_stacks_of(self.main_thread, span, &mut visit),
        });
    }

    /// Visits all of a span in order, with the thread's stack where it has one.
    fn visit_stacks_of(
        &self,
        thread: u32,
        [mut now, end]: [i64; 2],
        visit: &mut impl FnMut([i64; 2], Option<FrameId>),
    ) {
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

    fn cause(&self, frame: Option<FrameId>, is_launch: bool) -> Cause {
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
