//! Kernels that wait for host or device memory, according to their hardware counters.

use std::collections::BTreeSet;

use busway_data::{Bytes, Count, Nanos, trace::CountedLaunch};

use super::{
    context::Context,
    finding::{
        DeviceMemory, Finding, FindingKind, Kernels, Occurrences, Remedy, Rereads, ZeroCopy,
    },
};
use crate::report::buffers::LaunchTotals;

/// A kernel is memory-bound from this share of the peak bandwidth of device memory.
const MEMORY_BOUND_SHARE: f64 = 0.6;
/// Loading this many times the allocated bytes shows rereads, however allocations were rounded.
const MIN_REREAD_RATIO: f64 = 1.5;

/// The launches that one change would speed up.
struct Affected<'a> {
    launches: Vec<&'a CountedLaunch>,
    sum: LaunchTotals,
    kernels: Kernels,
    saving_ns: i64,
    occurrences: Occurrences,
}

pub fn find(context: &Context<'_>) -> Vec<Finding> {
    zero_copy(context).into_iter().chain(device_memory(context)).collect()
}

fn affected<'a>(
    context: &Context<'a>,
    saving: impl Fn(&CountedLaunch) -> i64,
) -> Option<Affected<'a>> {
    let all = context.trace.counted.iter().flatten();
    let (launches, savings): (Vec<_>, Vec<_>) =
        all.map(|launch| (launch, saving(launch))).filter(|pair| pair.1 > 0).unzip();
    let sum = launches.iter().copied().map(LaunchTotals::from).reduce(LaunchTotals::plus)?;
    let costliest = |key: fn(&&CountedLaunch) -> _| {
        context.costliest(launches.iter().map(key).zip(savings.iter().copied()))
    };
    let names: BTreeSet<_> = launches.iter().map(|launch| launch.name).collect();
    let traffic = context.bandwidths.traffic(&costliest(|launch| Some(launch.name))[0].0, sum);
    Some(Affected {
        sum,
        kernels: Kernels { traffic: traffic.into(), others: Count(names.len() as u64 - 1) },
        saving_ns: savings.iter().copied().fold(0, i64::saturating_add),
        occurrences: Occurrences {
            sites: costliest(|launch| launch.site),
            spans: context.select(|_, it| it.is_kernel() && names.contains(&it.name)).1.spans,
        },
        launches,
    })
}

/// The loaded bytes as a multiple of the allocated ones, if that shows rereads.
fn reread_ratio(loaded: u64, allocated: u64) -> Option<f64> {
    Some(loaded as f64 / allocated as f64)
        .filter(|&ratio| allocated > 0 && ratio >= MIN_REREAD_RATIO)
}

fn zero_copy(context: &Context<'_>) -> Option<Finding> {
    let Affected { launches, sum, kernels, saving_ns, occurrences } =
        affected(context, |launch| context.bandwidths.saving_if_resident(launch))?;
    let system = kernels.traffic.system;
    let pinned = launches.iter().map(|launch| launch.allocated.system).max().unwrap_or(0);
    let within_launch = launches
        .iter()
        .filter_map(|&launch| {
            reread_ratio(LaunchTotals::from(launch).system()[0], launch.allocated.system)
        })
        .reduce(f64::max);
    let across_launches = reread_ratio(system.loaded_bytes, pinned);
    let to_copy = if pinned > 0 { system.bytes.min(pinned) } else { system.bytes };
    let kind = FindingKind::ZeroCopy(ZeroCopy {
        kernels,
        is_uncoalesced: sum.system_line_usage().is_some(),
        rereads: within_launch
            .map(Rereads::WithinLaunch)
            .or(across_launches.map(Rereads::AcrossLaunches)),
        copy_time: Nanos::clamped((to_copy as f64 / context.ceiling.rate.0) as i64),
    });
    Some(Finding { kind, saving_ns, occurrences })
}

/// What would help a memory-bound launch, and the share of its time that would remain.
fn remedy(context: &Context<'_>, launch: &CountedLaunch) -> Option<(Remedy, f64)> {
    let measured = LaunchTotals::from(launch);
    let [read, written] = measured.dram()?.map(|bytes| bytes as f64);
    let share = (read + written) / launch.duration as f64 / context.bandwidths.device?.0;
    if share < MEMORY_BOUND_SHARE || context.bandwidths.saving_if_resident(launch) > 0 {
        return None;
    }
    Some(match (measured.device_line_usage(), reread_ratio(read as u64, launch.allocated.device)) {
        (Some(used), _) => (Remedy::Coalesce, (read * used + written) / (read + written)),
        (_, Some(ratio)) => (Remedy::Reuse, (read / ratio + written) / (read + written)),
        _ => (Remedy::NarrowTypes, 0.5),
    })
}

fn device_memory(context: &Context<'_>) -> Option<Finding> {
    let helped_by = |wanted| {
        let saving = |launch: &CountedLaunch| {
            let remaining = remedy(context, launch).filter(|remedy| remedy.0 == wanted);
            remaining.map_or(0, |(_, share)| ((1.0 - share) * launch.duration as f64) as i64)
        };
        Some((wanted, affected(context, saving)?))
    };
    let all =
        [Remedy::NarrowTypes, Remedy::Reuse, Remedy::Coalesce].into_iter().filter_map(helped_by);
    let (remedy, Affected { kernels, saving_ns, occurrences, .. }) =
        all.max_by_key(|pair| pair.1.saving_ns)?;
    let dram = kernels.traffic.dram?;
    let found = DeviceMemory {
        kernels,
        dram_bytes: Bytes(dram.bytes),
        bandwidth_share: dram.share?,
        remedy,
    };
    Some(Finding { kind: FindingKind::DeviceMemory(found), saving_ns, occurrences })
}
