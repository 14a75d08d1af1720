//! GPU time lost to allocators, page faults, other GPUs and the host.

use std::ops::Range;

use busway_data::{Count, Nanos, trace::CallKind};

use super::{
    context::Context,
    finding::{Finding, FindingKind},
};
use crate::report::{
    copy_calls::MAX_DISPATCH_GAP,
    migrations::{self, is_fault},
    totals::is_communication,
};

/// The share of pinned throughput that prefetching reaches. It lies between the H2D and D2H
/// figures of `busway bench`.
const PREFETCH_SHARE: f64 = 0.3;
/// Fewer calls than this are set-up, not churn.
const MIN_CHURN_CALLS: u64 = 4;

pub fn find(context: &Context<'_>) -> Vec<Finding> {
    let (split, activities) = (context.split, context.simulator.activities);
    let last_end = activities.iter().map(|activity| activity.end).max().unwrap_or(0);
    let span = activities.first().map_or(0, |first| first.start)..last_end;
    let pinning = churn(context, &span, CallKind::is_pinning, split.pinning_ns, |idle, calls| {
        FindingKind::PinChurn { idle, calls }
    });
    let allocating = churn(
        context,
        &span,
        |kind| kind == CallKind::Allocate,
        split.allocating_ns,
        |idle, calls| FindingKind::AllocChurn { idle, calls },
    );
    let host =
        host_bound(context, span.start, split.host_ns - pinning.saving_ns - allocating.saving_ns);
    vec![pinning, allocating, page_migration(context), peer_traffic(context), host]
}

fn churn(
    context: &Context<'_>,
    span: &Range<i64>,
    is_of_kind: fn(CallKind) -> bool,
    idle_ns: i64,
    kind: fn(Nanos, Count) -> FindingKind,
) -> Finding {
    let calls = context.trace.calls.iter();
    let calls = calls.filter(|call| is_of_kind(call.kind) && span.contains(&call.start));
    let count = calls.clone().count() as u64;
    Finding {
        kind: kind(Nanos::clamped(idle_ns), Count(count)),
        saving_ns: if count >= MIN_CHURN_CALLS { idle_ns } else { 0 },
        sites: context.costliest(calls.map(|call| (call.site, call.end - call.start))),
    }
}

fn page_migration(context: &Context<'_>) -> Finding {
    let activities = context.simulator.activities;
    let (copies, sites) = context.select(|_, activity| is_fault(activity));
    let faulting = migrations::time_of(activities.iter().filter(|activity| is_fault(activity)));
    let kernels = activities.iter().filter(|activity| activity.is_kernel());
    let kernels = kernels.map(|kernel| [kernel.start, kernel.end]).collect();
    // A kernel may compute for none or all of the time that it faults, so half of it is counted.
    let stalled = faulting.total() - faulting.shared_with(&kernels) / 2;
    let prefetching = copies.bytes as f64 / (PREFETCH_SHARE * context.ceiling.rate.0);
    Finding {
        kind: FindingKind::PageMigration(copies),
        saving_ns: stalled - prefetching as i64,
        sites,
    }
}

fn peer_traffic(context: &Context<'_>) -> Finding {
    let saving_ns = context.split.communication_ns;
    Finding {
        kind: FindingKind::PeerTraffic { share: context.split.share_of(saving_ns) },
        saving_ns,
        sites: context.select(|_, activity| is_communication(activity)).1,
    }
}

fn host_bound(context: &Context<'_>, start: i64, idle_ns: i64) -> Finding {
    let (split, simulator) = (context.split, context.simulator);
    // The trace does not show what the host did in a gap, but it has the line that ended the gap.
    let gaps = simulator.activities.iter().scan(start, |busy_until, activity| {
        let gap = activity.start - *busy_until;
        *busy_until = activity.end.max(*busy_until);
        Some((activity.site.filter(|_| gap > MAX_DISPATCH_GAP && activity.call.is_some()), gap))
    });
    let overhead = split.span() + simulator.warm_up - context.what_if.unchanged.span_ns;
    // The profiler's overhead is spread over the host's time both in and between copies.
    let overhead =
        overhead.max(0) as f64 * idle_ns as f64 / (split.host_ns + split.transfer_ns).max(1) as f64;
    Finding {
        kind: FindingKind::HostBound { share: split.share_of(idle_ns) },
        saving_ns: idle_ns - overhead as i64,
        sites: context.costliest(gaps),
    }
}
