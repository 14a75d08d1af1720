//! The sentence that opens a report.

use busway_analysis::{
    Verdict,
    report::{Bound, Report},
};

use crate::format::{percent, time};

pub fn headline(report: &Report) -> (Verdict, String) {
    let split = report.split;
    let of_span = |part| format!("{} of {}", percent(split.share_of(part)), time(split.span()));
    let transfers = format!("Transfers take {}.", percent(split.share_of(split.transfer_ns)));
    let cause = if report.buffers.is_some() { "PCIe" } else { "copies" };
    match report.verdict {
        Bound::TransferBound => (
            Verdict::Limited,
            format!("Transfer-bound: the GPU waits on {cause} for {}.", of_span(split.transfer_ns)),
        ),
        Bound::ComputeBound => (
            if report.findings.is_empty() { Verdict::Healthy } else { Verdict::Limited },
            format!(
                "Compute-bound: the GPU computes for {}. {transfers}",
                of_span(split.compute_ns)
            ),
        ),
        Bound::CommunicationBound => (
            Verdict::Limited,
            format!(
                "Communication-bound: the GPU waits on other GPUs for {}. {transfers}",
                of_span(split.communication_ns)
            ),
        ),
        Bound::HostBound => (
            Verdict::Limited,
            format!(
                "Host-bound: the GPU has no work from the CPU for {}. {transfers}",
                of_span(split.host_ns)
            ),
        ),
        Bound::NoGpuWork => (
            Verdict::CannotTell,
            "There is no GPU work here. Record with GPU activity on, or widen the selection."
                .to_owned(),
        ),
    }
}
