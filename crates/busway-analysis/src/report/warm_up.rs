//! Finds where a program's warm-up ends. Loading modules, compiling and tuning stall the GPU at first,
//! whereas a slow host stalls it at every step.

use std::collections::BTreeSet;

use busway_data::trace::{Activity, Direction};

use super::what_if::is_small;

/// A shorter stall does not count as warm-up.
const MIN_STALL: i64 = 10_000_000;
/// In the first `1 / EARLY` of the work, a stall is warm-up even if it is short beside the span.
const EARLY: i64 = 20;
/// With fewer activities, a stall that does not recur may be the trace's whole point.
const MIN_ACTIVITIES_TO_RECUR: usize = 2_000;

/// A kernel that the GPU had to wait for.
struct Stall {
    index: usize,
    /// The idle time just before it.
    last: i64,
    /// The GPU's work up to here.
    work: i64,
    is_first_run: bool,
    follows_download: bool,
}

fn stalls(activities: &[Activity]) -> Vec<Stall> {
    let (mut stalls, mut seen, mut busy_until, mut work) =
        (Vec::new(), BTreeSet::new(), None, 0i64);
    let (mut longest, mut follows_download) = (0, false);
    for (index, activity) in activities.iter().enumerate() {
        let last = busy_until.map_or(0, |time| activity.start - time);
        longest = last.max(longest);
        follows_download |= !is_small(activity)
            && activity.transfer().is_some_and(|copy| copy.direction == Direction::DeviceToHost);
        if activity.is_kernel() {
            let is_first_run = seen.insert(activity.name);
            let stall = Stall { index, last, work, is_first_run, follows_download };
            stalls.extend((longest >= MIN_STALL).then_some(stall));
            (longest, follows_download) = (0, false);
        }
        busy_until = busy_until.max(Some(activity.end));
        work = work.saturating_add(activity.duration());
    }
    stalls
}

/// Counts the warm-up activities. At least a quarter of all remain.
pub fn len(activities: &[Activity]) -> usize {
    let last_end = activities.iter().map(|activity| activity.end).max().unwrap_or(0);
    let all_work = activities.iter().map(Activity::duration).fold(0, i64::saturating_add);
    let (stalls, count) = (stalls(activities), activities.len());
    let late = stalls.iter().filter(|stall| stall.index >= count / 2);
    let recurring = BTreeSet::from_iter(late.map(|stall| activities[stall.index].name));
    let is_warm_up = |stall: &&Stall| {
        let kernel = &activities[stall.index];
        let is_long = stall.last >= MIN_STALL.max((last_end - kernel.start) / 4);
        let is_loading = stall.is_first_run && (is_long || stall.work <= all_work / EARLY);
        // A checkpoint may be too rare to recur.
        let is_over = count >= MIN_ACTIVITIES_TO_RECUR
            && stall.index <= count / 4
            && !(recurring.contains(&kernel.name) || stall.follows_download);
        stall.index <= count * 3 / 4 && (is_loading || is_over)
    };
    stalls.iter().rfind(is_warm_up).map_or(0, |stall| stall.index)
}
