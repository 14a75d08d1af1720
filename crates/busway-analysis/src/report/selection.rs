//! Selects the part of a trace to analyse: the user's window or range, without the warm-up.

use std::collections::BTreeSet;

use busway_data::{
    Intervals, Nanos,
    trace::{Activity, Trace},
};

/// A shorter stall does not count as warm-up.
const MIN_STALL: i64 = 10_000_000;
/// In the first `1 / EARLY` of the work, a stall is warm-up even if it is short beside the span.
const EARLY: i64 = 20;

#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// Both times count from the first GPU work.
    pub start: Option<Nanos>,
    pub end: Option<Nanos>,
    pub range: Option<String>,
}

impl Selection {
    /// Keeps the work that starts in the window and was issued in the range. If no range has that
    /// name, gives some names that exist.
    pub fn apply(&self, trace: &mut Trace) -> Result<(), Vec<String>> {
        let origin = trace.origin();
        let at = |offset: Nanos| origin.saturating_add_unsigned(offset.0);
        let window = self.start.map_or(i64::MIN, at)..self.end.map_or(i64::MAX, at);
        let ranges = self.range.as_ref().map(|wanted| {
            // `ProfilerStep` stands for every `ProfilerStep#N`.
            let matches =
                |name: &str| name == wanted.trim() || name.split('#').next() == Some(wanted.trim());
            trace
                .ranges
                .iter()
                .filter(|range| matches(trace.name(range.name)))
                .map(|range| [range.start, range.end])
                .collect::<Intervals>()
        });
        if ranges.as_ref().is_some_and(|ranges| ranges.0.is_empty()) {
            let names: BTreeSet<_> =
                trace.ranges.iter().map(|range| trace.name(range.name)).collect();
            return Err(names.into_iter().take(12).map(str::to_owned).collect());
        }
        let is_kept = |start, issued| {
            window.contains(&start) && ranges.as_ref().is_none_or(|ranges| ranges.contains(issued))
        };
        let calls = &trace.calls;
        let mut left_out = Vec::new();
        trace.activities.retain(|activity| {
            let issued = activity.call.map_or(activity.start, |call| calls[call as usize].start);
            let is_kept = is_kept(activity.start, issued);
            left_out.extend((!is_kept).then_some([activity.start, activity.end]));
            is_kept
        });
        trace.left_out = left_out.into_iter().collect();
        // With idle time cut out, every counted launch but the first starts as it is issued.
        if let Some(launches) = &mut trace.counted {
            launches.retain(|launch| is_kept(launch.issued.max(origin), launch.issued));
        }
        Ok(())
    }
}

/// Counts the warm-up activities, which are those before the last long stall that precedes a
/// kernel's first launch. Module loading and autotuning stall once for each kernel, whereas a slow
/// host stalls at every step.
pub fn warm_up(activities: &[Activity]) -> usize {
    let last_end = activities.iter().map(|activity| activity.end).max().unwrap_or(0);
    let all_work = activities.iter().map(Activity::duration).fold(0, i64::saturating_add);
    let (mut seen, mut busy_until, mut count) = (BTreeSet::new(), None, 0);
    let (mut work, mut stall_since_kernel) = (0i64, 0);
    // At least a quarter of the activities must remain to be analysed.
    for (index, activity) in activities.iter().enumerate().take(activities.len() * 3 / 4 + 1) {
        let stall = busy_until.map_or(0, |time| activity.start - time);
        stall_since_kernel = stall.max(stall_since_kernel);
        if activity.is_kernel() {
            let is_long = stall >= MIN_STALL.max((last_end - activity.start) / 4);
            let is_early = stall_since_kernel >= MIN_STALL && work <= all_work / EARLY;
            if seen.insert(activity.name) && (is_long || is_early) {
                count = index;
            }
            stall_since_kernel = 0;
        }
        busy_until = busy_until.max(Some(activity.end));
        work = work.saturating_add(activity.duration());
    }
    count
}
