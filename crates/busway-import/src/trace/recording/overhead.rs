//! Removes the recorder's overhead from a trace, where it would look like a slow host.

use busway_data::{Intervals, trace::Trace};

/// Removes those parts of `ours` in which every GPU was idle, and closes up the gaps.
pub fn remove_overhead(trace: &mut Trace, ours: Intervals) {
    if ours.0.is_empty() {
        return;
    }
    let busy: Intervals =
        trace.activities.iter().map(|activity| [activity.start, activity.end]).collect();
    let last_end = busy.0.last().map_or(0, |last| last[1]);
    let outside = Intervals::from_iter([[i64::MIN, trace.origin()], [last_end, i64::MAX]]);
    // A nanosecond after each call stays, so that the next still comes after its return.
    let returns = trace.calls.iter().map(|call| [call.end, call.end + 1]).collect();
    let cuts = ours.without(&outside).without(&busy).without(&returns).0;
    let mut removed_before = vec![0];
    cuts.iter().for_each(|[start, end]| {
        removed_before.push(removed_before[removed_before.len() - 1] + (end - start));
    });
    let close_up = |time: &mut i64| {
        let passed = cuts.partition_point(|cut| cut[1] <= *time);
        *time = cuts.get(passed).map_or(*time, |cut| cut[0].min(*time)) - removed_before[passed];
    };
    let activities = trace.activities.iter_mut().map(|it| [&mut it.start, &mut it.end]);
    let calls = trace.calls.iter_mut().map(|it| [&mut it.start, &mut it.end]);
    let ranges = trace.ranges.iter_mut().map(|it| [&mut it.start, &mut it.end]);
    let stacks = trace.stacks.threads.iter_mut().flatten().map(|it| [&mut it.start, &mut it.end]);
    let launches = trace.counted.iter_mut().flatten().map(|it| &mut it.issued);
    let samples = trace.stacks.samples.iter_mut().flatten().map(|it| &mut it.time);
    activities
        .chain(calls)
        .chain(ranges)
        .chain(stacks)
        .flatten()
        .chain(launches)
        .chain(samples)
        .chain(&mut trace.ends_at)
        .for_each(close_up);
}
