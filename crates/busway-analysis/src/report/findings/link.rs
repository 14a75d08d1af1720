//! Pinned copies that saturate their PCIe link, or fall far short of it.

use busway_data::{Link, Rate, trace::HostMemory};

use super::{
    context::Context,
    finding::{Finding, FindingKind},
};
use crate::report::{ceiling::large_pinned_rate, what_if::SMALL_COPY};

pub fn find(context: &Context<'_>) -> Vec<Finding> {
    slow_link(context).into_iter().chain(saturation(context)).collect()
}

fn is_short_of(rate: Rate, expected: Rate) -> bool {
    // `expected` is a pinned throughput, which is already only a share of the line rate.
    rate.0 < Link::SLOW_SHARE / Link::HEALTHY.end() * expected.0
}

fn slow_link(context: &Context<'_>) -> Option<Finding> {
    let expected = context.ceiling.expected?;
    let (copies, occurrences) = context.select(|_, activity| large_pinned_rate(activity).is_some());
    (copies.count > 0 && is_short_of(copies.rate(), expected)).then(|| Finding {
        kind: FindingKind::SlowLink { rate: copies.rate(), expected },
        saving_ns: context.saving_of(context.simulator.at_rate(expected)),
        occurrences,
    })
}

fn saturation(context: &Context<'_>) -> Option<Finding> {
    // Copies that are too short to measure a link can still saturate it.
    let (copies, occurrences) = context.select(|_, activity| {
        activity
            .transfer()
            .is_some_and(|copy| copy.host == HostMemory::Pinned && copy.bytes > Some(SMALL_COPY))
    });
    if is_short_of(copies.rate(), context.ceiling.rate) || copies.dur_ns <= context.split.compute_ns
    {
        return None;
    }
    let saving_ns = context.what_if.overlap.span_ns - context.what_if.resident.span_ns;
    Some(Finding { kind: FindingKind::LinkSaturated(copies), saving_ns, occurrences })
}
