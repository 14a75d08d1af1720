//! Damage: wrong bytes, errors on a port, and replays.

use busway_data::{
    Count, Link, cases,
    machine::{Counter, Gpu, Port},
    measurement::{Cause, Failure},
};

use super::{Finding, Subject, Verdict::*};

const RESEAT: &str = "Reseat the card, and try it without any riser or at a lower PCIe speed.";
const KERNEL_LOG: &str = "sudo dmesg | grep -Ei 'aer|xid|dmar|amd-vi'";

/// Fewer than this in a few seconds is no measure of a rate.
const LEAST_RISE: u64 = 3;
/// A lifetime total worth a mention.
const MANY: u64 = 1000;

pub fn find(subject: &Subject<'_>) -> Vec<Finding> {
    let (gpu, mut findings) = (subject.gpu, Vec::new());
    let corrupt = || {
        subject.machine.failures.iter().filter(|failure| {
            failure.cause == Cause::WrongBytes && failure.key.gpu == Some(gpu.index)
        })
    };
    if let Some(failure) = corrupt().find(|failure| failure.key.peer.is_none()) {
        let headline = format!("Copies came out with wrong bytes ({}).", failure.key.case);
        let detail = format!(
            "Results from this GPU cannot be trusted. {RESEAT} If that does not help, test the host's memory."
        );
        findings.push(
            Finding::new("corrupt-copies", Faulty, headline, detail)
                .fix("See the kernel's log", KERNEL_LOG),
        );
    }
    let is_refused = |failure: &&Failure| {
        let is_pinned = [cases::UP_PINNED, cases::DOWN_PINNED].contains(&failure.key.case.as_str());
        is_pinned && failure.cause == Cause::DriverError && failure.key.gpu == Some(gpu.index)
    };
    if let Some(failure) = subject.machine.failures.iter().find(is_refused) {
        let headline = format!("The GPU could not make a plain copy: {}.", failure.reason);
        let detail = "Another program may hold it or its memory. If none does, the GPU or its driver has failed.";
        findings.push(
            Finding::new("copy-error", CannotTell, headline, detail)
                .fix("See the kernel's log", KERNEL_LOG),
        );
    }
    findings.extend(off_the_bus(gpu));
    let mut peers: Vec<_> = corrupt().filter_map(|failure| failure.key.peer).collect();
    peers.sort_unstable();
    peers.dedup();
    if !peers.is_empty() {
        let peers: Vec<_> = peers.iter().map(usize::to_string).collect();
        let headline = format!(
            "Peer access to GPU {} is advertised, but a verified copy failed.",
            peers.join(", ")
        );
        let redirecting = gpu.path.iter().find(|port| port.redirects_peers == Some(true));
        let seen =
            redirecting.map(|port| format!(" ACS is on at {}.", port.address)).unwrap_or_default();
        let detail = format!(
            "The IOMMU or ACS usually causes this.{seen} Boot with iommu=pt, or turn ACS off in the firmware."
        );
        let finding = Finding::new("peer-failure", Faulty, headline, detail)
            .fix("See ACS", "sudo lspci -vvv | grep ACSCtl");
        findings.push(finding.fix("Until then", "export NCCL_P2P_DISABLE=1"));
    }

    let allowed = subject.link.unwrap_or(Link::FASTEST).allowed_replays_a_minute();
    let a_minute = |counter: Counter| counter.rise as f64 * 60e9 / gpu.watched.0.max(1) as f64;
    let is_too_fast =
        |counter: &Counter| counter.rise >= LEAST_RISE && a_minute(*counter) > allowed;
    let is_rising = |port: &&Port| {
        port.corrected_errors.as_ref().is_some_and(is_too_fast)
            || port.uncorrected_errors.is_some_and(|errors| errors.rise > 0)
    };
    let errors = |port: &Port| {
        [port.corrected_errors, port.uncorrected_errors].map(Option::unwrap_or_default)
    };
    let verdict = if gpu.load.is_loaded() { Faulty } else { CannotTell };
    let already = findings.len();
    for port in gpu.path.iter().filter(is_rising) {
        let [corrected, uncorrected] = errors(port).map(|errors| Count(errors.rise));
        let headline = format!(
            "Errors rose on {}: {corrected} corrected and {uncorrected} uncorrected in {}.",
            port.address, gpu.watched
        );
        let detail = format!("Either end of a link can count its errors. {RESEAT}");
        findings.push(
            Finding::new("link-errors", verdict, headline, detail)
                .fix("See the kernel's log", KERNEL_LOG),
        );
    }
    if let Some(replays) = gpu.replays.filter(is_too_fast) {
        let headline = format!(
            "The link replays {:.0} packets a minute, where {allowed:.0} are allowed.",
            a_minute(replays)
        );
        let detail = format!("Each replay is a packet that arrived damaged. {RESEAT}");
        findings.push(
            Finding::new("replays", verdict, headline, detail).fix("Watch it", "busway watch"),
        );
    }

    let history = |port: &Port| match errors(port) {
        _ if !port.error_flags.is_empty() => {
            Some(format!("{} on {}", port.error_flags.join(", "), port.address))
        }
        [corrected, uncorrected] if corrected.total >= MANY || uncorrected.total > 0 => {
            Some(format!(
                "{} corrected and {} uncorrected on {}",
                Count(corrected.total),
                Count(uncorrected.total),
                port.address
            ))
        }
        _ => None,
    };
    let replayed = gpu
        .replays
        .filter(|replays| replays.total >= MANY)
        .map(|replays| format!("{} replays", Count(replays.total)));
    let past: Vec<_> = gpu.path.iter().filter_map(history).chain(replayed).collect();
    if findings.len() == already && !past.is_empty() {
        let headline = format!("There have been errors since boot: {}.", past.join("; "));
        let detail = "Training and power saving leave a few. They matter if they rise under load.";
        findings.push(Finding::new("past-errors", Healthy, headline, detail));
    }
    findings
}

fn off_the_bus(gpu: &Gpu) -> Option<Finding> {
    let is_silent = gpu.path.last().is_some_and(|port| port.is_silent);
    let (verdict, headline) = match (gpu.fell_off_the_bus, is_silent) {
        (true, true) => (Faulty, "The GPU has fallen off the bus."),
        (true, false) => (
            CannotTell,
            "The log says that the GPU fell off the bus, perhaps before the last boot.",
        ),
        (false, true) => {
            (CannotTell, "The GPU does not answer: it is powered off, or has fallen off the bus.")
        }
        (false, false) => return None,
    };
    let detail = "Falling off usually comes from power, heat or seating: check the supply and its cables, the cooling, and any riser.";
    Some(
        Finding::new("off-the-bus", verdict, headline, detail)
            .fix("See the kernel's log", KERNEL_LOG),
    )
}
