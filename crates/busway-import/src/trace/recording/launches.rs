//! Estimates when each kernel was launched, since timing every launch would slow a program by a third.
//!
//! Correlation numbers give the order of all calls, so a launch lies between two recorded calls. On an
//! idle GPU it was just before its kernel's start. Launches that queued are spread evenly between the
//! nearest known times.

use std::collections::BTreeMap;

use busway_data::trace::{Activity, Call, CallKind, LAUNCH_LATENCY};

use crate::trace::builder::Builder;

/// Work that starts within this many nanoseconds of other work's end was queued behind it. The
/// first limit is for the same stream, and the second for another.
const QUEUED: [i64; 2] = [3_000, 10_000];

struct Launch {
    correlation: u64,
    stream: u32,
    /// The latest time at which it can have been launched.
    latest: i64,
    was_queued: bool,
}

pub fn infer(builder: &mut Builder) {
    builder.calls.sort_unstable_by_key(|call| call.1);
    let mut launches = unrecorded(builder);
    let activities = launches.len();
    launches.dedup_by_key(|launch| launch.correlation);
    // Only a graph's launch starts several kernels.
    builder.trace.has_graphs |= launches.len() < activities;
    let (calls, issuers) = (&builder.calls, issuers(builder));
    let following =
        |launch: &Launch| calls.partition_point(|call| call.1 < Some((0, launch.correlation)));
    let mut inferred = Vec::with_capacity(launches.len());
    let mut rest = &mut launches[..];
    while let Some(next) = rest.first().map(following) {
        let (before, after) = (next.checked_sub(1).map(|index| calls[index].0), calls.get(next));
        let len = rest.partition_point(|launch| {
            after.is_none_or(|after| Some((0, launch.correlation)) < after.1)
        });
        let run = rest.split_off_mut(..len).expect("it is within the slice");
        let times = times(run, before, after.map(|after| after.0.start - 1));
        inferred.extend(run.iter().zip(times).map(|(launch, time)| {
            let issuers = issuers.range(..(launch.stream, launch.correlation)).next_back();
            let on_stream =
                issuers.filter(|found| found.0.0 == launch.stream).map(|found| *found.1);
            let thread = on_stream.or(before.map(|call| call.thread)).unwrap_or(0);
            let call = Call { start: time, end: time, thread, kind: CallKind::Launch, site: None };
            (call, Some((0, launch.correlation)))
        }));
    }
    builder.calls.extend(inferred);
}

/// The thread that issued each recorded call's work, by stream and correlation. A launch is taken
/// to come from the last thread that used its stream, and not from one that only prefetches.
fn issuers(builder: &Builder) -> BTreeMap<(u32, u64), u32> {
    let issuer = |(activity, correlation): &(Activity, Option<(u64, u64)>)| {
        let call = builder.calls.binary_search_by_key(correlation, |call| call.1).ok()?;
        Some(((activity.stream, (*correlation)?.1), builder.calls[call].0.thread))
    };
    builder.activities.iter().filter_map(issuer).collect()
}

/// Returns a launch for each activity that has no recorded call, in launch order.
fn unrecorded(builder: &Builder) -> Vec<Launch> {
    let mut ends: Vec<_> =
        builder.activities.iter().map(|(activity, _)| (activity.end, activity.stream)).collect();
    ends.sort_unstable();
    let was_queued = |activity: &Activity| {
        let ended = &ends[..ends.partition_point(|end| end.0 <= activity.start)];
        ended.last().is_some_and(|&(end, stream)| {
            activity.start - end <= QUEUED[usize::from(stream != activity.stream)]
        })
    };
    let launch = |(activity, correlation): &(Activity, Option<(u64, u64)>)| {
        builder.calls.binary_search_by_key(correlation, |call| call.1).err()?;
        Some(Launch {
            correlation: correlation.filter(|id| id.1 != 0)?.1,
            stream: activity.stream,
            latest: activity.start - LAUNCH_LATENCY,
            was_queued: was_queued(activity),
        })
    };
    let mut launches: Vec<_> = builder.activities.iter().filter_map(launch).collect();
    launches.sort_unstable_by_key(|launch| (launch.correlation, launch.latest));
    launches
}

/// Estimates the times of the launches between the call `before` and the start of the call `after`.
fn times(run: &mut [Launch], before: Option<Call>, after: Option<i64>) -> Vec<i64> {
    run.iter_mut().rev().fold(after.unwrap_or(i64::MAX), |limit, launch| {
        launch.latest = launch.latest.min(limit);
        launch.latest
    });
    let first = run[0].latest;
    // A call that outlasts the first launch was on another thread.
    let earliest = before.map_or(first, |call| {
        if call.end <= first + LAUNCH_LATENCY { call.end } else { call.start.min(first) }
    });
    let (mut times, mut known) = (Vec::with_capacity(run.len()), earliest);
    for stretch in run.split_inclusive(|launch| !launch.was_queued) {
        let (from, to) = (known, stretch[stretch.len() - 1].latest.max(known));
        let step = (to - from) / stretch.len() as i64;
        let earlier = (0..stretch.len() as i64).rev().map(|steps| to - steps * step);
        times.extend(
            stretch.iter().zip(earlier).map(|(launch, time)| time.min(launch.latest).max(from)),
        );
        known = to;
    }
    times
}
