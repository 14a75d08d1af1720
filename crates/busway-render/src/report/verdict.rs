//! The sentence that opens a report.

use busway_analysis::{
    Verdict,
    report::{Bound, NoWork, Report},
};

use crate::{
    format::{joined, percent, time},
    message::Describe,
};

pub fn headline(report: &Report) -> (Verdict, String) {
    let split = report.split;
    let of_span = |part| format!("{} of {}", percent(split.share_of(part)), time(split.span()));
    let transfers = format!("Transfers take {}.", percent(split.share_of(split.transfer_ns)));
    let cause = if report.buffers.is_some() { "PCIe" } else { "copies" };
    let host_ns = split.host_ns - report.idle.gpu_shared_ns;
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
                "Host-bound: the GPU has no work from the CPU for {}{}. {transfers}",
                of_span(host_ns),
                main_cause(report, host_ns)
            ),
        ),
        Bound::GpuShared => (
            Verdict::Limited,
            format!(
                "GPU shared, or kernels are missing from the trace: work was queued and the GPU did not start it for {}. {transfers}",
                of_span(report.idle.gpu_shared_ns)
            ),
        ),
        Bound::NoGpuWork => {
            let cause = report.no_work.as_ref().unwrap_or(&NoWork::Unknown).describe();
            (Verdict::CannotTell, format!("There is no GPU work here. {cause}"))
        }
    }
}

/// Names a cause only if it holds most of the time.
fn main_cause(report: &Report, host_ns: i64) -> &'static str {
    let causes = [
        (report.idle.data_loading_ns, ", mostly while data loads"),
        (report.idle.launch_bound_ns, ", mostly between short kernels"),
        (report.idle.host_work_ns, ", mostly during the host's own work"),
    ];
    causes.iter().find(|cause| cause.0 > host_ns / 2).map_or("", |cause| cause.1)
}

impl Describe for NoWork {
    fn describe(&self) -> String {
        match self {
            Self::NotSelected => "The trace has some, outside --start, --end or --range. Widen the selection.",
            Self::ProfilerFailed(messages) => {
                return format!("The profiler was on, and reported: {}", joined(messages.iter().map(|text| format!("\"{text}\"")), " "));
            }
            Self::OnlyCalls => "The program launched work, but the profiler saw none of it run. Check that the profiler supports this driver and GPU, and that no other profiler was on.",
            Self::OnlyOperators => "The profiler saw only the CPU. Add ProfilerActivity.CUDA to its activities, and check that the program uses a GPU.",
            Self::Unknown => "Check that the program uses a GPU, and record with GPU activity on.",
        }
        .to_owned()
    }
}
