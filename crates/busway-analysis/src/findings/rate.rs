//! Pinned rates that do not fit their link, and pageable ones far below them.

use busway_data::{
    Link, Rate, cases,
    machine::{Iommu, Load, Port},
};

use super::{Finding, Subject, Verdict::*};
use crate::{path::HopKind, percent};

/// Pageable copies at less than this share of the pinned rate are worth a note.
const HALVED: f64 = 0.6;

pub fn find(subject: &Subject<'_>) -> Vec<Finding> {
    let judged =
        subject.link.zip(subject.pinned_rate()).filter(|_| !subject.gpu.shares_host_memory);
    judged
        .and_then(|(link, rate)| misfit(subject, link, rate))
        .into_iter()
        .chain(slow_pageable(subject))
        .collect()
}

/// Why a pinned rate is too high or too low for its link.
pub fn misfit(subject: &Subject<'_>, link: Link, rate: Rate) -> Option<Finding> {
    let share = link.share_of(rate);
    if share > 1.0 {
        let headline =
            format!("{rate} one way is impossible on {link}, which carries {}.", link.rate());
        let half = Rate(rate.0 / 2.0);
        let detail = match link.share_of(half) {
            half_share if half_share <= 1.0 => format!(
                "Reads and writes were probably added: half of it is {half}, {} of the link. Or the link is misread, or the clock stopped before the copy did.",
                percent(half_share)
            ),
            _ => "The clock may have stopped before the copy did, or the copy stayed in device memory.".to_owned(),
        };
        return Some(
            Finding::new("impossible-rate", CannotTell, headline, detail)
                .fix("Measure it", "busway check"),
        );
    }
    if share >= Link::SUSPECT {
        return None;
    }
    let (gpu, host) = (subject.gpu, &subject.machine.host);
    let host_copy = subject.machine.rate(cases::HOST_COPY, None);
    let (verdict, cause) = if gpu.load == Load::ProbedShared {
        (CannotTell, "Another program was using the GPU.")
    } else if subject.path.hops.iter().any(|hop| hop.kind == HopKind::Tunnel) {
        (Limited, "The tunnel's cable carries less than the enclosure's slot.")
    } else if host.is_virtual || subject.path.ceiling.is_none() {
        (Limited, "The narrow hop is in the part of the path that cannot be seen from here.")
    } else if gpu.path.first().is_some_and(is_intel_chipset) {
        (
            Limited,
            "The slot hangs from the chipset, whose link to the CPU is not shown, and is shared.",
        )
    } else if host_copy
        .is_some_and(|copy| 2.0 * copy.0 < Link::HEALTHY.start() * link.rate().0 && rate.0 > copy.0)
    {
        (Limited, "The host's memory is about as slow. Check that every memory channel is filled.")
    } else if gpu.iommu == Some(Iommu::Translating) {
        (
            Limited,
            "The IOMMU translates every access, which can cost this much. Try booting with iommu=pt.",
        )
    } else {
        (
            Faulty,
            "Nothing that can be seen explains it. Reseat the card, and check the firmware's PCIe and power settings.",
        )
    };
    let headline =
        format!("Pinned copies reach {rate}, only {} of {link}'s {}.", percent(share), link.rate());
    Some(
        Finding::new(
            "slow-link",
            verdict,
            headline,
            format!("{cause}{}", lesser_links(link, rate)),
        )
        .fix("Measure more", "busway bench link"),
    )
}

/// A sentence that names the links on which the rate would be healthy, or nothing.
pub fn lesser_links(link: Link, rate: Rate) -> String {
    let links: Vec<_> = link.lesser_fitting(rate).iter().map(Link::to_string).collect();
    if links.is_empty() {
        String::new()
    } else {
        format!(" The rate would fit {}.", links.join(" or "))
    }
}

/// Intel puts its chipsets' root ports at devices 1a to 1d.
fn is_intel_chipset(root: &Port) -> bool {
    root.vendor == Some(Port::INTEL)
        && ["1a", "1b", "1c", "1d"]
            .iter()
            .any(|device| root.address.contains(&format!(":00:{device}.")))
}

fn slow_pageable(subject: &Subject<'_>) -> Option<Finding> {
    let directions = [
        ("uploads", cases::UP_PAGEABLE, cases::UP_PINNED, cases::UP_ENGINE),
        ("downloads", cases::DOWN_PAGEABLE, cases::DOWN_PINNED, cases::DOWN_ENGINE),
    ];
    directions.into_iter().find_map(|(direction, pageable, pinned, engine)| {
        let (pageable, pinned) = (subject.rate(pageable)?, subject.rate(pinned)?);
        (pageable.0 < HALVED * pinned.0).then_some(())?;
        let headline = format!("Pageable {direction} reach {pageable}, {} of the pinned rate.", percent(pageable.0 / pinned.0));
        let detail = "The link is not the cause: the driver copies through a buffer on one thread, at the pace of the host's memory and of any sandbox.";
        let finding = Finding::new("pageable", Healthy, headline, detail);
        Some(match subject.rate(engine) {
            Some(engine) if engine.0 < 1.1 * pageable.0 => finding,
            Some(engine) => finding.fix(&format!("Get {engine} with no code change"), "busway run -- COMMAND"),
            None => finding.fix("With no code change", "busway run -- COMMAND"),
        })
    })
}
