//! Hops that were built slower than the card: slots, uplinks and tunnels.

use busway_data::Link;

use super::{Finding, Subject, Verdict::Limited, inspect};
use crate::path::HopKind;

pub fn find(subject: &Subject<'_>) -> Vec<Finding> {
    let (path, mut findings) = (subject.path, Vec::new());
    if subject.gpu.shares_host_memory {
        return findings;
    }
    if path.hops.iter().any(|hop| hop.kind == HopKind::Tunnel) {
        let slot = path
            .best_seen
            .map(|best| format!(", in an enclosure that gives it {best} ({})", best.rate()));
        let headline =
            format!("The GPU is behind a Thunderbolt or USB4 tunnel{}.", slot.unwrap_or_default());
        let detail = "A tunnel's ports report a nominal Gen1, which is ignored. The cable's own rate is not shown, and may be lower still.";
        return vec![
            Finding::new("tunnel", Limited, headline, detail)
                .fix("See the cable's rate", "boltctl list"),
        ];
    }
    let by_driver = subject.gpu.driver_view.and_then(|view| view.best);
    if let Some((card, slot)) = path.card.zip(path.slot().and_then(|slot| slot.best).or(by_driver))
    {
        let cost = format!("{} each way, against the card's {}", slot.rate(), card.rate());
        let finding = |id, headline: String, detail: &str| {
            let finding = Finding::new(id, Limited, headline, detail.trim_end());
            match path.slot().filter(|slot| !slot.port.address.is_empty()) {
                Some(slot) => finding.fix("See the slot", inspect(&slot.port.address)),
                None => finding,
            }
        };
        if slot.width() < card.width() {
            let headline = format!(
                "The slot has {} of the card's {} lanes, so the link is {slot}: {cost}.",
                slot.width(),
                card.width()
            );
            let detail = "Boards often share one set of lanes between two slots or with an SSD. The manual shows which slot has all of them.";
            findings.push(finding("slot-narrower", headline, detail));
        }
        if slot.generation() < card.generation() {
            let headline = format!(
                "The CPU or board holds this Gen{} card to {slot}: {cost}.",
                card.generation()
            );
            let detail = format!(
                "Unless the firmware's PCIe speed setting is turned down, only a newer platform changes that. {}",
                lanes_by_design(card)
            );
            findings.push(finding("slot-slower", headline, &detail));
        }
    }

    let uplink = path.hops.iter().find(|hop| hop.kind == HopKind::Uplink && hop.is_narrowest);
    if let Some((uplink, best)) = uplink.and_then(|hop| Some((hop, hop.best?))) {
        let headline = format!(
            "The path narrows to {best} ({}) at the uplink into {}.",
            best.rate(),
            uplink.port.address
        );
        let detail = "The slot hangs from a chipset or a switch, and shares that uplink with its other devices. Move the card to a slot wired to the CPU.";
        findings.insert(
            0,
            Finding::new("narrow-uplink", Limited, headline, detail)
                .fix("See the tree", "lspci -tv"),
        );
    }
    findings
}

fn lanes_by_design(card: Link) -> String {
    match card.width() {
        16.. => String::new(),
        width => format!("The card has {width} lanes by design, so x{width} is no fault."),
    }
}
