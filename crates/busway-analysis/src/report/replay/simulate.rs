//! Runs the steps of a replay, to give the span of the edited trace.

use std::collections::BTreeMap;

use busway_data::trace::{Activity, Call, CallKind, Direction, LAUNCH_LATENCY, Source};

use super::{
    edit::Edit,
    graph::{Replay, Step, engine_of},
    host_clock::HostClock,
};
use crate::report::overhead;

impl Replay<'_> {
    /// The span with each activity edited, and without the profiler's own cost on the host.
    pub fn span(&self, edit: impl Fn(usize, &Activity) -> Edit) -> i64 {
        self.span_with_allocations(|time| time, edit)
    }

    /// As [`span`](Self::span), with a change to the duration of each pinned allocation.
    pub fn span_with_allocations(
        &self,
        allocation_time: fn(i64) -> i64,
        edit: impl Fn(usize, &Activity) -> Edit,
    ) -> i64 {
        // torch.profiler takes a launch from 10.25 to 13.6 µs.
        let overhead = if self.trace.source == Source::Kineto { 0.25 } else { 0.0 };
        let of_call = |call: &Call| overhead::of_call(self.trace, call);
        self.span_discounting((overhead, &of_call), allocation_time, edit)
    }

    /// The overhead is a share of the host's time between calls that follow closely, and a time for
    /// each call.
    pub fn span_discounting(
        &self,
        (overhead, overhead_of): (f64, &dyn Fn(&Call) -> i64),
        allocation_time: fn(i64) -> i64,
        edit: impl Fn(usize, &Activity) -> Edit,
    ) -> i64 {
        let mut ends = vec![0; self.activities.len()];
        // When each activity releases its stream. An overlapped D2H copy does so before it ends.
        let mut releases = ends.clone();
        let mut issues = ends.clone();
        // When each copy engine finishes the copies whose durations were changed.
        let mut links = BTreeMap::new();
        let mut host = HostClock::new(overhead);
        let (mut last_completed, mut last_issue) = ([i64::MIN; 2], None);
        let (mut first, mut last) = (i64::MAX, i64::MIN);

        for &(time, step) in &self.steps {
            match step {
                Step::Issue(index) => {
                    let index = index as usize;
                    let activity = &self.activities[index];
                    let copy_call = self.copy_calls[index];
                    if let Some(copy_call) =
                        copy_call.filter(|_| edit(index, activity) == Edit::Removed)
                    {
                        host.work_until(copy_call.prepared_from);
                        host.skip_until(time);
                    }
                    if let Some(call) = self.trace.call_of(activity) {
                        host.work_until(time);
                        // A graph's kernels share one call.
                        if last_issue.replace((time, call.thread)) != Some((time, call.thread)) {
                            host.shift -= overhead_of(call);
                        }
                    }
                    issues[index] = time + host.shift;
                }
                Step::Start(index) => {
                    let index = index as usize;
                    let (activity, dependencies) =
                        (&self.activities[index], &self.dependencies[index]);
                    let change = edit(index, activity);
                    let keeps_delay = change.keeps_delay(activity);
                    let issued = dependencies.lead.map(|lead| {
                        issues[index]
                            + match change {
                                Edit::Queued { lead, .. } => lead,
                                _ if keeps_delay => lead,
                                _ => lead.min(LAUNCH_LATENCY),
                            }
                    });
                    let after = dependencies
                        .after
                        .iter()
                        .flatten()
                        .map(|&other| releases[other as usize])
                        .max();
                    let ready = issued.max(after).unwrap_or(activity.start);
                    // A delay with no known call is the host's, so it is kept.
                    let delay = if keeps_delay || issued.is_none() {
                        dependencies.unexplained
                    } else {
                        dependencies.unexplained.min(LAUNCH_LATENCY)
                    };
                    let engine_free = dependencies
                        .engine_predecessor
                        .map_or(i64::MIN, |engine_predecessor| ends[engine_predecessor as usize]);
                    // Work that has not been issued yet cannot block work that is ready.
                    let is_yet_to_be_issued = |engine_predecessor: u32| {
                        let engine_predecessor = engine_predecessor as usize;
                        self.dependencies[engine_predecessor].issued > dependencies.issued
                            && issues[engine_predecessor] > ready + delay
                    };
                    let queued_start = match dependencies.engine_predecessor {
                        _ if dependencies.was_queued => ready.max(engine_free) + delay,
                        Some(engine_predecessor) if is_yet_to_be_issued(engine_predecessor) => {
                            ready + delay
                        }
                        _ => engine_free.max(ready + delay),
                    };
                    let mut schedule_copy = |ready: i64, duration| {
                        let free = links.entry(engine_of(activity)).or_insert(i64::MIN);
                        let start = ready.max(*free);
                        *free = start + duration;
                        start
                    };
                    let (start, duration, release) = match change {
                        Edit::Keep => (queued_start, activity.duration(), None),
                        Edit::Takes(duration) | Edit::Queued { duration, .. }
                            if activity.transfer().is_some() =>
                        {
                            (schedule_copy(queued_start, duration), duration, None)
                        }
                        Edit::Takes(duration) | Edit::Queued { duration, .. } => {
                            (queued_start, duration, None)
                        }
                        // A removed copy ends with its predecessor on the engine, which the next
                        // copy then waits for.
                        Edit::Removed => (
                            engine_free.max(0),
                            0,
                            Some(if issued.is_some() { after.unwrap_or(0) } else { ready + delay }),
                        ),
                        Edit::Overlaps(duration) => {
                            let is_upload = activity
                                .copy()
                                .is_some_and(|copy| copy.direction == Direction::HostToDevice);
                            let early = issued.unwrap_or(self.activities[0].start);
                            let start = schedule_copy(
                                if is_upload { early } else { ready + delay },
                                duration,
                            );
                            let unblocked =
                                if issued.is_some() { after.unwrap_or(0) } else { ready + delay };
                            (
                                start,
                                duration,
                                Some(if is_upload {
                                    unblocked.max(start + duration)
                                } else {
                                    unblocked
                                }),
                            )
                        }
                    };
                    ends[index] = start + duration;
                    releases[index] = release.unwrap_or(ends[index]);
                    // The host's time around a removed copy still counts.
                    let passed = issued.unwrap_or(ready + delay).max(self.activities[0].start);
                    let [from, to] =
                        if change == Edit::Removed { [passed; 2] } else { [start, ends[index]] };
                    (first, last) = (first.min(from), last.max(to));
                }
                Step::End(index) => {
                    last_completed = [time, last_completed[1].max(ends[index as usize])]
                }
                Step::Return(call, copy) => {
                    let (index, call) = (call, &self.trace.calls[call as usize]);
                    let copy = copy.map(|copy| {
                        (copy as usize, edit(copy as usize, &self.activities[copy as usize]))
                    });
                    let copy_call = copy.and_then(|(copy, _)| self.copy_calls[copy]);
                    // If another thread issued work meanwhile, this thread's wait delayed nothing.
                    let was_only_issuer = last_issue
                        .is_none_or(|(at, thread)| thread == call.thread || at <= call.start);
                    match (copy, copy_call) {
                        _ if !was_only_issuer => {}
                        (Some((_, Edit::Removed)), Some(copy_call))
                            if copy_call.wait == Some(index) =>
                        {
                            host.skip_until(copy_call.resumed)
                        }
                        (Some((_, Edit::Removed)), _) => host.skip_until(time),
                        (Some((_, Edit::Queued { lead, .. })), _)
                            if call.kind != CallKind::Sync =>
                        {
                            host.wait(call.start, time, i64::MIN, lead);
                        }
                        (None, _) if call.kind == CallKind::AllocatePinned => {
                            let time = call.end - call.start;
                            host.shift -= time - allocation_time(time);
                        }
                        (Some((_, Edit::Overlaps(_))), _) => {
                            host.work_until((call.start + LAUNCH_LATENCY).min(time));
                            host.skip_until(time);
                        }
                        (Some((copy, change)), _)
                            if call.kind != CallKind::Sync
                                && time > self.activities[copy].start
                                && copy_call.is_some_and(|copy_call| copy_call.wait.is_some()) =>
                        {
                            let after_copy = time - self.activities[copy].end;
                            host.wait(
                                call.start,
                                time,
                                ends[copy]
                                    + if change.keeps_delay(&self.activities[copy]) {
                                        after_copy
                                    } else {
                                        after_copy.clamp(0, LAUNCH_LATENCY)
                                    },
                                0,
                            );
                        }
                        _ if call.kind == CallKind::Sync => {
                            let own = time - call.start.max(last_completed[0]);
                            host.wait(call.start, time, last_completed[1].saturating_add(own), own);
                        }
                        _ => {}
                    }
                }
            }
        }
        last.saturating_sub(first).max(0)
    }
}
