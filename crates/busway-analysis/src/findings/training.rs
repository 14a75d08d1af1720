//! Links that trained below what both of their ends can do.

use busway_data::Link;

use super::{Finding, Subject, Verdict::*, inspect};

pub fn find(subject: &Subject<'_>) -> Vec<Finding> {
    let (gpu, path) = (subject.gpu, subject.path);
    if gpu.shares_host_memory {
        return Vec::new();
    }
    let hops = path.hops.iter().filter(|hop| hop.is_real());
    let mut findings: Vec<_> = hops
        .filter_map(|hop| Some((hop, hop.state?, hop.best?)))
        .flat_map(|(hop, state, best)| {
            let target = hop.port.target_generation.filter(|&target| target < best.generation());
            judge(subject, &hop.port.address, state, best, target)
        })
        .collect();

    // With the slot out of sight, only the driver's maximum speed is known to be the slot's too.
    if let (None, Some(state), Some(best)) = (path.slot(), path.state, path.best_seen) {
        let knows_slot_speed = gpu.driver_view.is_some_and(|view| view.best.is_some())
            && !subject.machine.host.is_virtual;
        let certain = Link::new(
            if knows_slot_speed { best.generation() } else { state.generation() },
            state.width(),
        )
        .unwrap_or(state);
        let address = gpu.address.as_deref().unwrap_or_default();
        if !gpu.load.is_loaded() {
            findings.extend(judge(subject, address, state, best, None));
        } else {
            findings.extend(judge(subject, address, state, certain, None));
            if !certain.is_at_least(best) {
                let headline = format!(
                    "Under load the link is {state} ({}), where the card can do {best}.",
                    state.rate()
                );
                let detail = "The slot cannot be seen from here, so a lesser slot and a fault look alike. Run this on the host itself, or ask its owner.";
                findings.push(Finding::new("reduced-link", Limited, headline, detail));
            }
        }
    }
    findings
}

fn judge(
    subject: &Subject<'_>,
    port: &str,
    state: Link,
    best: Link,
    target: Option<u8>,
) -> Vec<Finding> {
    let target = target
        .map(|generation| format!(" The port's target speed is set to Gen{generation}."))
        .unwrap_or_default();
    let mut findings = Vec::new();
    if state.is_at_least(best) {
        return findings;
    }
    if !subject.gpu.load.is_loaded() {
        // Power saving that takes lanes takes speed too.
        let verdict = if state.generation() >= best.generation() { CannotTell } else { Healthy };
        let headline =
            format!("The link was at {state} of {best}, but the GPU was not known to be working.");
        let detail = format!("Speed and width both drop at idle to save power.{target}");
        return vec![
            Finding::new("idle-link", verdict, headline, detail)
                .fix("Read it under load, on that machine", "busway check"),
        ];
    }
    if state.width() < best.width() {
        let headline = format!(
            "Under load the link at {port} has {} lanes, where both ends have {}.",
            state.width(),
            best.width()
        );
        let detail = "Reseat the card, and try it without any riser or adapter. If the board can split this slot's lanes, check that setting.";
        findings.push(
            Finding::new("lost-lanes", Faulty, headline, detail).fix("See the link", inspect(port)),
        );
    }
    if state.generation() < best.generation() {
        let headline = format!(
            "Under load the link at {port} is stuck at Gen{}, where both ends can do Gen{}.",
            state.generation(),
            best.generation()
        );
        let detail = format!(
            "Set the slot's speed in the firmware, update the firmware, and try the card without any riser.{target}"
        );
        findings.push(
            Finding::new("stuck-speed", Faulty, headline, detail)
                .fix("See the link", inspect(port)),
        );
    }
    findings
}
