//! Simulates a trace with some of its copies changed, keeping its dependencies.
//!
//! Work starts after its call, after the previous work on its stream, and after any work on another
//! stream that it was seen to wait for. A host wait returns once all the work that had ended by
//! then has ended. Work that was serialised on a copy or compute engine stays serialised. Any delay
//! that these rules do not explain is kept, so an unchanged replay is exact.

use std::collections::BTreeMap;

use busway_data::trace::{
    Activity, CallKind, Direction, HostMemory, LAUNCH_LATENCY, Source, Trace, Work,
};

use super::copy_calls::{CopyCall, MAX_DISPATCH_GAP};

/// Work that starts this soon after other work ends is taken to have waited for it.
const MAX_DEPENDENCY_GAP: i64 = 20_000;

/// The change that a replay makes to one activity.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Edit {
    Keep,
    /// The copy or kernel takes this long.
    Takes(i64),
    /// The copy takes this long on its own stream, and the host does not wait for it.
    Overlaps(i64),
    /// The activity is removed, along with the host's work for it.
    Removed,
}

impl Edit {
    /// The delay before a pageable copy is staging, so it disappears when the copy is made faster.
    fn keeps_delay(self, activity: &Activity) -> bool {
        let is_pageable = activity.copy().is_some_and(|copy| copy.host == HostMemory::Pageable);
        match self {
            Self::Keep => true,
            Self::Takes(duration) => !is_pageable || duration > activity.duration(),
            Self::Overlaps(_) | Self::Removed => false,
        }
    }
}

/// A hardware unit that a GPU's streams share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Engine {
    Compute,
    Upload,
    Download,
}

fn engine_of(activity: &Activity) -> Option<(u32, Engine)> {
    let engine = match activity.transfer() {
        Some(copy) if copy.direction == Direction::HostToDevice => Engine::Upload,
        Some(_) => Engine::Download,
        None if activity.kind == Work::Kernel => Engine::Compute,
        None => return None,
    };
    Some((activity.device, engine))
}

#[derive(Clone, Copy)]
enum Step {
    Issue(u32),
    /// This is separate from `Issue`, since an engine may serve streams out of issue order.
    Start(u32),
    End(u32),
    /// The return of a call, and the copy that it was made for.
    Return(u32, Option<u32>),
}

struct Dependencies {
    issued: i64,
    /// The time from the call's start until the work could start, if the call is known.
    lead: Option<i64>,
    /// The previous work on its stream, and the work on another stream that it waited for.
    after: [Option<u32>; 2],
    /// The last work that its engine had finished.
    engine_predecessor: Option<u32>,
    /// Whether it was ready before that work ended, and queued behind it.
    was_queued: bool,
    unexplained: i64,
}

pub struct Replay<'a> {
    trace: &'a Trace,
    activities: &'a [Activity],
    copy_calls: &'a [Option<CopyCall>],
    dependencies: Vec<Dependencies>,
    steps: Vec<(i64, Step)>,
}

impl<'a> Replay<'a> {
    pub fn new(
        trace: &'a Trace,
        activities: &'a [Activity],
        copy_calls: &'a [Option<CopyCall>],
    ) -> Self {
        let mut by_end: Vec<u32> = (0..activities.len() as u32).collect();
        by_end.sort_by_key(|&index| activities[index as usize].end);
        let mut ended = by_end.iter().copied().peekable();
        let mut on_stream =
            vec![
                None::<u32>;
                activities.iter().map(|activity| activity.stream as usize + 1).max().unwrap_or(0)
            ];
        let (mut dependencies, mut last_ended): (Vec<Dependencies>, _) =
            (Vec::with_capacity(activities.len()), None);
        let mut last_on_engine = BTreeMap::new();
        for (index, activity) in activities.iter().enumerate() {
            let end_of = |other: u32| activities[other as usize].end;
            while let Some(other) =
                ended.next_if(|&other| (other as usize) < index && end_of(other) <= activity.start)
            {
                last_ended = Some(other);
                last_on_engine
                    .extend(engine_of(&activities[other as usize]).map(|engine| (engine, other)));
            }
            let previous = on_stream[activity.stream as usize].replace(index as u32);
            let call = trace.call_of(activity).filter(|call| call.start <= activity.start);
            let issued = call
                .map_or(activity.start, |call| call.start)
                .max(previous.map_or(0, |other| dependencies[other as usize].issued));
            let is_blocking =
                copy_calls[index].is_some_and(|copy_call| copy_call.wait == Some(copy_call.call));
            let lead = call.map(|call| {
                (if is_blocking { 0 } else { call.end - call.start } + LAUNCH_LATENCY)
                    .min(activity.start - issued)
            });
            let ready = lead.map(|lead| issued + lead).max(previous.map(end_of));
            let follows_closely = |other| activity.start - end_of(other) <= MAX_DEPENDENCY_GAP;
            let other = last_ended.filter(|&other| {
                let was_awaited =
                    follows_closely(other) && dependencies[other as usize].issued <= issued;
                Some(end_of(other)) > ready && (was_awaited || call.is_none())
            });
            let ready = ready.max(other.map(end_of));
            let engine_predecessor =
                engine_of(activity).and_then(|engine| last_on_engine.get(&engine).copied());
            let queued = engine_predecessor.filter(|&engine_predecessor| {
                follows_closely(engine_predecessor) && Some(end_of(engine_predecessor)) > ready
            });
            let unexplained =
                queued.map(end_of).or(ready).map_or(0, |ready| activity.start - ready);
            let (after, was_queued) = ([previous, other], queued.is_some());
            dependencies.push(Dependencies {
                issued,
                lead,
                after,
                engine_predecessor,
                was_queued,
                unexplained,
            });
        }

        let mut returns: Vec<_> =
            trace.calls.iter().map(|call| (call.kind == CallKind::Sync).then_some(None)).collect();
        for (index, copy_call) in copy_calls
            .iter()
            .enumerate()
            .filter_map(|(index, copy_call)| Some((index as u32, (*copy_call)?)))
        {
            [Some(copy_call.call), copy_call.wait]
                .into_iter()
                .flatten()
                .for_each(|call| returns[call as usize] = Some(Some(index)));
        }
        let first = dependencies.iter().map(|dependencies| dependencies.issued).min().unwrap_or(0);
        let returns = returns
            .into_iter()
            .zip(&trace.calls)
            .enumerate()
            .filter(|(_, (_, call))| call.end >= first);
        let issues = dependencies
            .iter()
            .enumerate()
            .map(|(index, dependencies)| (dependencies.issued, Step::Issue(index as u32)));
        let starts =
            (0..).zip(activities).map(|(index, activity)| (activity.start, Step::Start(index)));
        let ends =
            by_end.into_iter().map(|index| (activities[index as usize].end, Step::End(index)));
        let returns = returns.filter_map(|(index, (copy, call))| {
            Some((call.end, Step::Return(index as u32, copy?)))
        });
        let mut steps: Vec<_> = issues.chain(starts).chain(ends).chain(returns).collect();
        // The sort is stable, so simultaneous steps keep the order above.
        steps.sort_by_key(|step| step.0);
        Self { trace, activities, copy_calls, dependencies, steps }
    }

    /// The span with each activity edited, and without the profiler's own cost on the host.
    pub fn span(&self, edit: impl Fn(usize, &Activity) -> Edit) -> i64 {
        // torch.profiler takes a launch from 10.25 to 13.6 µs.
        self.span_discounting(if self.trace.source == Source::Kineto { 0.25 } else { 0.0 }, edit)
    }

    /// `overhead` is the profiler's share of the host's time between calls that follow closely.
    pub fn span_discounting(&self, overhead: f64, edit: impl Fn(usize, &Activity) -> Edit) -> i64 {
        let mut ends = vec![0; self.activities.len()];
        // When each activity releases its stream. An overlapped D2H copy does so before it ends.
        let mut releases = ends.clone();
        let mut issues = ends.clone();
        // When each copy engine finishes the copies whose durations were changed.
        let mut links = BTreeMap::new();
        let mut host = Host { shift: 0, at: i64::MIN, overhead };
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
                        last_issue = Some((time, call.thread));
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
                        issues[index] + if keeps_delay { lead } else { lead.min(LAUNCH_LATENCY) }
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
                        Edit::Takes(duration) if activity.transfer().is_some() => {
                            (schedule_copy(queued_start, duration), duration, None)
                        }
                        Edit::Takes(duration) => (queued_start, duration, None),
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

/// Models the host as one thread, whose clock is ahead of the trace's by `shift`.
struct Host {
    shift: i64,
    /// The time that the simulation has reached, on the trace's clock.
    at: i64,
    overhead: f64,
}

impl Host {
    fn work_until(&mut self, time: i64) {
        let spent = time.saturating_sub(self.at);
        if (0..=2 * MAX_DISPATCH_GAP).contains(&spent) {
            self.shift -= (spent as f64 * self.overhead) as i64;
        }
        self.at = self.at.max(time);
    }

    fn skip_until(&mut self, time: i64) {
        if self.at != i64::MIN && time > self.at {
            self.shift -= time - self.at;
        }
        self.at = self.at.max(time);
    }

    /// Makes the call that ran from `start` to `end` return at `returns`, and last at least
    /// `least`.
    fn wait(&mut self, start: i64, end: i64, returns: i64, least: i64) {
        self.work_until(start);
        self.shift = returns.max(start + self.shift + least) - end;
        self.at = self.at.max(end);
    }
}
