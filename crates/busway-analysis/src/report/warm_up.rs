//! Finds where a program's warm-up ends. Loading modules, compiling and tuning stall the GPU at first,
//! whereas a slow host stalls it at every step.

use std::collections::{BTreeMap, BTreeSet};

use busway_data::trace::{Activity, Direction, Trace};

use super::{idle, what_if::is_small};

/// A shorter stall does not count as warm-up.
const MIN_STALL: i64 = 10_000_000;
/// In the first `1 / EARLY` of the work, a stall is warm-up even if it is short beside the span.
/// Later ones are if together they take that much of the span.
const EARLY: i64 = 20;
/// With fewer activities, a stall that does not recur may be the trace's whole point.
const MIN_ACTIVITIES_TO_RECUR: usize = 2_000;
/// A kernel that stalls this often and then no more was being tuned for each new shape.
const MIN_TUNED_SHAPES: usize = 8;

/// A kernel that the GPU had to wait for.
struct Stall {
    index: usize,
    /// The idle time just before it.
    last: i64,
    /// The longest idle time since the kernel before.
    longest: [i64; 2],
    /// The GPU's work up to here.
    work: i64,
    is_first_run: bool,
    follows_download: bool,
}

fn stalls(activities: &[Activity]) -> Vec<Stall> {
    let (mut stalls, mut seen, mut busy_until, mut work) =
        (Vec::new(), BTreeSet::new(), None, 0i64);
    let (mut longest, mut follows_download) = ([0; 2], false);
    for (index, activity) in activities.iter().enumerate() {
        let last = busy_until.map_or(0, |time| activity.start - time);
        if last > longest[1] - longest[0] {
            longest = [activity.start - last, activity.start];
        }
        follows_download |= !is_small(activity)
            && activity.transfer().is_some_and(|copy| copy.direction == Direction::DeviceToHost);
        if activity.is_kernel() {
            let is_first_run = seen.insert(activity.name);
            let stall = Stall { index, last, longest, work, is_first_run, follows_download };
            stalls.extend((longest[1] - longest[0] >= MIN_STALL).then_some(stall));
            (longest, follows_download) = ([0; 2], false);
        }
        busy_until = busy_until.max(Some(activity.end));
        work = work.saturating_add(activity.duration());
    }
    stalls
}

/// Counts the warm-up activities. At least a quarter of all remain.
pub fn len(trace: &Trace) -> usize {
    let activities = if trace.starts_late { &[][..] } else { &trace.activities };
    let last_end = activities.iter().map(|activity| activity.end).max().unwrap_or(0);
    let all_work = activities.iter().map(Activity::duration).fold(0, i64::saturating_add);
    let stalls = stalls(activities);
    let is_loading = |stall: &&Stall| {
        let is_long = stall.last >= MIN_STALL.max((last_end - activities[stall.index].start) / 4);
        stall.is_first_run
            && stall.index <= activities.len() * 3 / 4
            && (is_long || stall.work <= all_work / EARLY)
    };
    let loaded = stalls.iter().rfind(is_loading).map_or(0, |stall| stall.index);
    let later = Vec::from_iter(not_recurring(trace, &stalls).filter(|stall| stall.index > loaded));
    let time: i64 = later.iter().map(|stall| stall.longest[1] - stall.longest[0]).sum();
    match later.last() {
        Some(last) if time >= (last_end - activities[loaded].start) / EARLY => last.index,
        _ => loaded,
    }
}

/// The stalls in the first quarter that compile or tune a kernel, which never stalls in the second half.
fn not_recurring<'s>(trace: &Trace, stalls: &'s [Stall]) -> impl Iterator<Item = &'s Stall> {
    let (count, name) =
        (trace.activities.len(), |stall: &Stall| trace.activities[stall.index].name);
    let recurring = BTreeSet::from_iter(stalls.iter().filter(|it| it.index >= count / 2).map(name));
    let mut counts = BTreeMap::<_, usize>::new();
    stalls.iter().for_each(|stall| *counts.entry(name(stall)).or_default() += 1);
    let compiling = idle::times_compiling(trace);
    stalls.iter().filter(move |stall| {
        // A checkpoint or an epoch's start may be too rare to recur.
        let prepares_kernel = stall.is_first_run
            || counts[&name(stall)] >= MIN_TUNED_SHAPES
            || compiling.overlaps(stall.longest);
        count >= MIN_ACTIVITIES_TO_RECUR
            && stall.index <= count / 4
            && prepares_kernel
            && !(recurring.contains(&name(stall)) || stall.follows_download)
    })
}
