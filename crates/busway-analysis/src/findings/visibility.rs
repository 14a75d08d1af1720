//! What the input does not show, and whether that leaves the verdict open.

use super::{Finding, Subject, Verdict::*, figure};

pub fn find(subject: &Subject<'_>, has_verdict: bool) -> Option<Finding> {
    let (gpu, path, host) = (subject.gpu, subject.path, &subject.machine.host);
    let is_moot = gpu.shares_host_memory
        || figure::is_of_device_memory(subject)
        || (subject.figure.is_some() && subject.link.is_none());
    if path.ceiling.is_some() || is_moot {
        return None;
    }
    let has_rate =
        subject.link.is_some() && (subject.pinned_rate().is_some() || subject.figure.is_some());
    // The driver's maximum speed covers the slot, and a link at full width has all its lanes.
    let driver_vouches = !host.is_virtual
        && gpu
            .driver_view
            .and_then(|view| view.best.zip(view.state))
            .is_some_and(|(best, state)| state.width() >= best.width());
    let verdict = if has_verdict || has_rate || driver_vouches { Healthy } else { CannotTell };
    let whole_dump = "sudo lspci -vv | busway check --machine -";
    Some(if host.is_virtual {
        let detail = "The host's slot, switches, NUMA placement and error counters are out of sight, so only a measured rate can judge the path.";
        let finding = Finding::new(
            "hidden-path",
            verdict,
            "This is a virtual machine, which hides the path above the GPU.",
            detail,
        );
        if has_rate { finding } else { finding.fix("Measure it, in that machine", "busway check") }
    } else if gpu.path.iter().any(|port| port.was_denied) {
        Finding::new(
            "needs-root",
            verdict,
            "lspci ran without root, so it shows no links.",
            "Its capabilities say <access denied>.",
        )
        .fix("Run it again", whole_dump)
    } else if gpu.address.is_none() {
        Finding::new(
            "hidden-path",
            verdict,
            "Only the card is known, and its slot may be slower.",
            "Add --slot, such as --slot gen3x16.",
        )
    } else {
        let headline = if path.card.is_some() {
            "The input does not show the whole path to the CPU."
        } else {
            "The input shows no link for this GPU."
        };
        let detail =
            "A narrower slot or uplink could be hidden. It takes every device's entry, in full.";
        Finding::new("hidden-path", verdict, headline, detail).fix("See all of it", whole_dump)
    })
}
