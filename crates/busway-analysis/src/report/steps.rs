//! Finds one typical step of a program's loop.

use std::collections::BTreeMap;

use busway_data::trace::{Activity, PROFILER_STEP, Trace};

use super::warm_up;

/// Fewer repeats than this show no loop.
const MIN_STEPS: usize = 3;

/// The step of median length. Steps are the profiler's, or else run from one start of a kernel to
/// its next. That kernel is the rarest of those that recur over most of the trace.
pub fn typical_step(trace: &Trace) -> Option<[i64; 2]> {
    typical_step_in(trace, &trace.activities[warm_up::len(trace)..])
}

/// The same, where the activities after the warm-up are already known.
pub fn typical_step_in(trace: &Trace, steady: &[Activity]) -> Option<[i64; 2]> {
    let (first, last) = (steady.first()?.start, steady.last()?.start);
    let marked = trace.ranges.iter().filter(|range| {
        trace.name(range.name).starts_with(PROFILER_STEP) && range.start < last && range.end > first
    });
    let mut steps = Vec::from_iter(marked.map(|range| [range.start, range.end]));
    if steps.len() < 2 {
        let mut starts = BTreeMap::<_, Vec<_>>::new();
        for kernel in steady.iter().filter(|activity| activity.is_kernel()) {
            starts.entry((kernel.device, kernel.name)).or_default().push(kernel.start);
        }
        let recurs = |starts: &Vec<i64>| {
            starts.len() >= MIN_STEPS && starts[starts.len() - 1] - starts[0] > (last - first) / 2
        };
        let starts =
            starts.into_values().filter(recurs).min_by_key(|starts| (starts.len(), starts[0]))?;
        steps = starts.windows(2).map(|pair| [pair[0], pair[1]]).collect();
    }
    steps.sort_by_key(|[start, end]| end - start);
    Some(steps[steps.len() / 2])
}
