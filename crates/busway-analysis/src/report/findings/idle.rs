//! GPU time lost to the host's own work, and to other processes.

use std::collections::BTreeMap;

use busway_data::{Nanos, trace::Source};

use super::{
    context::{Context, ranked},
    finding::{Finding, FindingKind, Occurrences},
};
use crate::report::{
    copy_calls::MAX_DISPATCH_GAP,
    idle::{self, Cause, Gap},
};

pub fn find(context: &Context<'_>) -> Vec<Finding> {
    let mut times = BTreeMap::<_, i64>::new();
    context.gaps.iter().for_each(|gap| *times.entry(gap.cause).or_default() += gap.duration());
    // All data loading is one finding, under its largest part.
    let is_loading = |cause: Cause| matches!(cause, Cause::DataLoading(_));
    let loading = times.iter().filter(|time| is_loading(*time.0)).max_by_key(|time| time.1);
    let causes = times.keys().filter(|&&cause| !is_loading(cause)).chain(loading.map(|it| it.0));
    let finding = |&cause: &Cause| {
        let is_part =
            |gap: &&Gap| gap.cause == cause || (is_loading(cause) && is_loading(gap.cause));
        finding(context, cause, context.gaps.iter().filter(is_part))
    };
    causes.map(finding).collect()
}

fn finding<'a>(
    context: &Context<'_>,
    cause: Cause,
    gaps: impl Iterator<Item = &'a Gap> + Clone,
) -> Finding {
    let idle_ns: i64 = gaps.clone().map(Gap::duration).sum();
    let share = context.split.share_of(idle_ns);
    let kind = match cause {
        Cause::DataLoading(mostly) => FindingKind::DataLoading { share, mostly },
        Cause::HostWork(task) => FindingKind::HostWork { share, task },
        Cause::Launches => FindingKind::LaunchBound { share, mean_kernel: mean_kernel(context) },
        Cause::Queued => FindingKind::GpuShared { share },
        Cause::Unknown => FindingKind::HostBound { share },
    };
    let mut sites = ranked(idle::sites(context.trace, gaps.clone()));
    // Without a stack, the nearest clue is the line that ended a long gap. A recording has that
    // line, which says more than a range.
    if cause == Cause::Unknown && (sites.is_empty() || context.trace.source == Source::Recording) {
        let long = gaps.clone().filter(|gap| gap.duration() > MAX_DISPATCH_GAP);
        sites.splice(..0, context.costliest(long.map(|gap| (gap.next_site, gap.duration()))));
    }
    let overhead = if cause == Cause::Launches { profilers_part(context, idle_ns) } else { 0 };
    let occurrences = Occurrences { sites, spans: gaps.map(|gap| gap.span).collect() };
    Finding { kind, saving_ns: idle_ns - overhead, occurrences }
}

fn mean_kernel(context: &Context<'_>) -> Nanos {
    let kernels = context.simulator.activities.iter().filter(|activity| activity.is_kernel());
    let time = kernels.clone().map(|kernel| kernel.duration()).fold(0, i64::saturating_add);
    Nanos::clamped(time / kernels.count().max(1) as i64)
}

/// The profiler's overhead is spread over the host's time in launches and in copies.
fn profilers_part(context: &Context<'_>, launching_ns: i64) -> i64 {
    let span = context.split.span() + context.simulator.warm_up;
    let overhead = (span - context.what_if.unchanged.span_ns).max(0) as f64;
    (overhead * launching_ns as f64 / (launching_ns + context.split.transfer_ns).max(1) as f64)
        as i64
}
