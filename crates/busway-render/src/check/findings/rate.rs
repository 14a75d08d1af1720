//! Throughput that does not match its link.

use busway_analysis::findings::{RateFinding, RunEffect, SlowLinkCause};
use busway_data::Link;

use super::commands::{CHECK, RUN};
use crate::{
    format::{copies_in, joined, percent},
    message::Message,
};

pub fn message(finding: &RateFinding) -> Message {
    match *finding {
        RateFinding::Impossible { rate, link, halved } => {
            let detail = match halved {
                Some(half) => format!(
                    "Reads and writes were probably added: half of it is {half}, {} of the PCIe bandwidth. Or the link is misread, or the clock stopped before the copy did.",
                    percent(link.share_of(half))
                ),
                None => "The clock may have stopped before the copy did, or the copy stayed in device memory.".to_owned(),
            };
            let headline = format!(
                "{rate} in one direction is impossible on {link}, whose bandwidth is {}.",
                link.rate()
            );
            Message::new(headline, detail).fix("Measure it", CHECK)
        }
        RateFinding::SlowLink { rate, link, cause, ref matching_links } => {
            let (share, bandwidth) = (percent(link.share_of(rate)), link.rate());
            Message::new(
                format!("Pinned copies reach {rate}, only {share} of {link}'s PCIe bandwidth, {bandwidth}."),
                format!("{}{}", explanation(cause), matching(matching_links)),
            )
            .fix("Measure more", "busway bench link")
        }
        RateFinding::SlowPageable { direction, pageable, pinned, under_run } => {
            let (copies, share) = (copies_in(direction), percent(pageable.0 / pinned.0));
            let message = Message::new(
                format!("Pageable {copies} reach {pageable}, {share} of pinned throughput."),
                "PCIe is not the cause: cudaMemcpy stages pageable memory on one thread, which is limited by the host's memory and by any sandbox.",
            );
            match under_run {
                RunEffect::Reaches(rate) => {
                    message.fix(format!("Get {rate} with no code change"), RUN)
                }
                RunEffect::NotMeasured => message.fix("With no code change", RUN),
                RunEffect::NoGain => message,
            }
        }
    }
}

fn explanation(cause: SlowLinkCause) -> &'static str {
    match cause {
        SlowLinkCause::SharedGpu => "Another program was using the GPU.",
        SlowLinkCause::Tunnel => "The tunnel's cable has less bandwidth than the enclosure's slot.",
        SlowLinkCause::HiddenHop => {
            "The bottleneck may be in a part of the PCIe path that is not visible from here."
        }
        SlowLinkCause::Undetermined => {
            "One figure does not show the cause. It may be how the copies were made or timed, a remote NUMA node, a busy host or another GPU on the same uplink, as well as the link."
        }
        SlowLinkCause::Chipset => {
            "The slot is behind the chipset, whose link to the CPU is shared and is not shown."
        }
        SlowLinkCause::HostMemory => {
            "The host's memory bandwidth is about as low. Check that every memory channel is populated."
        }
        SlowLinkCause::Iommu => {
            "The IOMMU translates every access, which can cost this much. Try booting with iommu=pt."
        }
        SlowLinkCause::Unexplained => {
            "Nothing visible explains it. Reseat the card, and check the firmware's PCIe and power settings."
        }
    }
}

/// A sentence to append, which names the links on which a throughput would be healthy.
pub fn matching(links: &[Link]) -> String {
    match links {
        [] => String::new(),
        _ => format!(" This throughput would be normal for {}.", joined(links, " or ")),
    }
}
