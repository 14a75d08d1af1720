//! GPU time lost to allocators, page faults and other GPUs.

use busway_data::{Count, Nanos, trace::CallKind};

use super::{
    context::Context,
    finding::{Finding, FindingKind, Occurrences},
};
use crate::report::{
    idle::churning_calls,
    migrations::{self, is_fault},
    totals::is_communication,
};

/// The share of pinned throughput that prefetching reaches. It lies between the H2D and D2H
/// figures of `busway bench`.
const PREFETCH_SHARE: f64 = 0.3;

pub fn find(context: &Context<'_>) -> Vec<Finding> {
    let split = context.split;
    let pinning = churn(context, CallKind::is_pinning, split.pinning_ns, |idle, calls| {
        FindingKind::PinChurn { idle, calls }
    });
    let allocating = churn(
        context,
        |kind| kind == CallKind::Allocate,
        split.allocating_ns,
        |idle, calls| FindingKind::AllocChurn { idle, calls },
    );
    vec![pinning, allocating, page_migration(context), peer_traffic(context)]
}

fn churn(
    context: &Context<'_>,
    is_of_kind: fn(CallKind) -> bool,
    idle_ns: i64,
    kind: fn(Nanos, Count) -> FindingKind,
) -> Finding {
    let calls = churning_calls(context.trace, context.simulator.activities, is_of_kind);
    Finding {
        kind: kind(Nanos::clamped(idle_ns), Count(calls.len() as u64)),
        saving_ns: if calls.is_empty() { 0 } else { context.simulator.gain_from(idle_ns) },
        occurrences: Occurrences {
            sites: context.costliest(calls.iter().map(|call| (call.site, call.end - call.start))),
            spans: calls.iter().map(|call| [call.start, call.end]).collect(),
        },
    }
}

fn page_migration(context: &Context<'_>) -> Finding {
    let activities = context.simulator.activities;
    let (copies, occurrences) = context.select(|_, activity| is_fault(activity));
    let faulting = migrations::time_of(activities.iter().filter(|activity| is_fault(activity)));
    let kernels = activities.iter().filter(|activity| activity.is_kernel());
    let kernels = kernels.map(|kernel| [kernel.start, kernel.end]).collect();
    // A kernel may compute for none or all of the time that it faults, so half of it is counted.
    let stalled = faulting.total() - faulting.shared_with(&kernels) / 2;
    let prefetching = copies.bytes as f64 / (PREFETCH_SHARE * context.ceiling.rate.0);
    Finding {
        kind: FindingKind::PageMigration(copies),
        saving_ns: stalled - prefetching as i64,
        occurrences,
    }
}

fn peer_traffic(context: &Context<'_>) -> Finding {
    let saving_ns = context.split.communication_ns;
    Finding {
        kind: FindingKind::PeerTraffic { share: context.split.share_of(saving_ns) },
        saving_ns,
        occurrences: context.select(|_, activity| is_communication(activity)).1,
    }
}
