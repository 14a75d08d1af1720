//! Infers what each activity waited for, and orders the steps of a replay.

use std::collections::BTreeMap;

use busway_data::trace::{Activity, CallKind, Direction, LAUNCH_LATENCY, Trace, Work};

use crate::report::copy_calls::CopyCall;

/// Work that starts this soon after other work ends is taken to have waited for it.
const MAX_DEPENDENCY_GAP: i64 = 20_000;

/// A hardware unit that a GPU's streams share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Engine {
    Compute,
    Upload,
    Download,
}

pub(super) fn engine_of(activity: &Activity) -> Option<(u32, Engine)> {
    let engine = match activity.transfer() {
        Some(copy) if copy.direction == Direction::HostToDevice => Engine::Upload,
        Some(_) => Engine::Download,
        None if activity.kind == Work::Kernel => Engine::Compute,
        None => return None,
    };
    Some((activity.device, engine))
}

#[derive(Clone, Copy)]
pub(super) enum Step {
    Issue(u32),
    /// This is separate from `Issue`, since an engine may serve streams out of issue order.
    Start(u32),
    End(u32),
    /// The return of a call, and the copy that it was made for.
    Return(u32, Option<u32>),
}

pub(super) struct Dependencies {
    pub(super) issued: i64,
    /// The time from the call's start until the work could start, if the call is known.
    pub(super) lead: Option<i64>,
    /// The previous work on its stream, and the work on another stream that it waited for.
    pub(super) after: [Option<u32>; 2],
    /// The last work that its engine had finished.
    pub(super) engine_predecessor: Option<u32>,
    /// Whether it was ready before that work ended, and queued behind it.
    pub(super) was_queued: bool,
    pub(super) unexplained: i64,
}

pub struct Replay<'a> {
    pub trace: &'a Trace,
    pub(super) activities: &'a [Activity],
    pub(super) copy_calls: &'a [Option<CopyCall>],
    pub(super) dependencies: Vec<Dependencies>,
    pub(super) steps: Vec<(i64, Step)>,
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

        let mut returns: Vec<_> = trace
            .calls
            .iter()
            .map(|call| {
                matches!(call.kind, CallKind::Sync | CallKind::AllocatePinned).then_some(None)
            })
            .collect();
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
}
