//! Pinned copies that fill their link, or fall far short of it.

use busway_data::{Link, Rate, trace::HostMemory};

use super::{Evidence, Finding};
use crate::{
    Fix,
    report::{ceiling::filling_rate, what_if::SMALL},
};

pub fn find(evidence: &Evidence<'_>) -> Vec<Finding> {
    slow_link(evidence).into_iter().chain(saturation(evidence)).collect()
}

fn is_short_of(rate: Rate, expected: Rate) -> bool {
    // A pinned rate is already a share of the line rate.
    rate.0 < Link::SUSPECT / Link::HEALTHY.end() * expected.0
}

fn slow_link(evidence: &Evidence<'_>) -> Option<Finding> {
    let expected = evidence.ceiling.expected?;
    let group = evidence.group(|_, activity| filling_rate(activity).is_some());
    let rate = group.rate();
    if group.copies.count == 0 || !is_short_of(rate, expected) {
        return None;
    }
    let check = Fix {
        purpose: "Find the hop, on that machine".to_owned(),
        command: "busway check".to_owned(),
    };
    let finding = Finding::new(
        "slow-link",
        evidence.what_if.unchanged.span_ns - evidence.trials.at_rate(expected).span_ns,
        format!("A slow link: pinned copies reach {rate}, where {expected} is expected."),
        "The slot, a far NUMA node, or others on the same link can each do this.",
        vec![check],
    );
    Some(finding.at(group.sites))
}

fn saturation(evidence: &Evidence<'_>) -> Option<Finding> {
    // Copies that are too short to judge a link by can still keep it full.
    let group = evidence.group(|_, activity| {
        activity
            .transfer()
            .is_some_and(|copy| copy.host == HostMemory::Pinned && copy.bytes > Some(SMALL))
    });
    let rate = group.rate();
    if is_short_of(rate, evidence.ceiling.rate) || group.copies.dur_ns <= evidence.split.compute_ns
    {
        return None;
    }
    let finding = Finding::new(
        "link-saturated",
        evidence.what_if.overlap.span_ns - evidence.what_if.resident.span_ns,
        format!(
            "The link is full: {} of pinned copies at {rate} take longer than the kernels.",
            group.bytes()
        ),
        "Move less: keep data resident, use narrower types, pack it, or overlap with the other direction. Or get a faster link, more VRAM or more GPUs.",
        vec![evidence.in_code([
            "send uint8 or half, and convert on the GPU: x.cuda().float()",
            "send uint8 or bfloat16, and call astype on the GPU",
            "send uint8 or float16, and call astype on the GPU",
            "send narrower types, and widen them in a kernel",
        ])],
    );
    Some(finding.at(group.sites))
}
