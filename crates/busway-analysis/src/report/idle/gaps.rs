//! Gives each part of a GPU's idle time a cause and a stack.

use busway_data::{
    Intervals,
    stacks::FrameId,
    trace::{Activity, Call, CallKind, Direction, Name, Trace},
};
use serde::Serialize;

use super::{
    host::Host,
    tasks::{HostTask, Loading},
};
use crate::report::{copy_calls::MAX_DISPATCH_GAP, what_if::is_small};

/// A framework issues its next operator within this time, even under a profiler.
const MAX_LAUNCH_INTERVAL: i64 = 500_000;
const MAX_SCALARS: usize = 2;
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
    let waiting = waiting.without(&churn);
    let (host, skew) = (Host::of(trace, &own, &waiting, &others), clock_skew(trace, &own));

    let mut gaps = Vec::new();
    for [start, end] in waiting.0 {
        let index = own.partition_point(|activity| activity.start < end);
        let (next, previous) = (own.get(index), index.checked_sub(1).map(|index| own[index]));
        let call = next.and_then(|next| trace.call_of(next));
        let next_site = next.filter(|_| call.is_some()).and_then(|next| next.site);
        let queued = call.map_or(end, |call| call.end.saturating_add(skew).max(start));
        let queued = if end - queued > MAX_DISPATCH_GAP { queued } else { end };
        // An operator may upload a scalar before its kernel.
        let launched = own[index..].iter().take(MAX_SCALARS + 1).find(|it| !is_small_upload(it));
        let is_launch = launched.is_some_and(|launched| launched.transfer().is_none())
            && next.zip(previous).is_some_and(|(next, previous)| {
                next.start - previous.start - (end - queued) <= MAX_LAUNCH_INTERVAL
            });
        host.stacks(call, [start, end], queued, |span, frame| {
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

fn is_small_upload(activity: &Activity) -> bool {
    is_small(activity) && activity.copy().is_some_and(|it| it.direction == Direction::HostToDevice)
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
