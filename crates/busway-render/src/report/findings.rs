//! The wording of each finding about a trace.

use busway_analysis::{
    Verdict,
    report::{
        Copies, DeviceMemory, Finding, FindingKind, HostTask, Kernels, Loading, Program, Remedy,
        Report, Rereads, ZeroCopy,
    },
};
use busway_data::{Bytes, Count};

use super::advice;
use crate::{
    document::Callout,
    format::{joined, or_blank, percent, time, truncated},
    message::{Fix, Message},
};

const MAX_KERNEL_NAME: usize = 60;
const MAX_SITES: usize = 3;

/// The report's findings as they are drawn, each with its saving and its sites.
pub fn callouts(report: &Report) -> Vec<Callout> {
    let callout = |finding: &Finding| {
        let Message { headline, detail, fixes } = message(finding, report.program);
        let (saving, share) =
            (time(finding.saving_ns), percent(report.split.share_of(finding.saving_ns)));
        let detail = format!("Predicted saving: {saving} ({share}). {detail} [{}]", finding.id());
        let fixes =
            sites(finding).into_iter().map(|site| Fix::new("At", site)).chain(fixes).collect();
        Callout { verdict: Verdict::Limited, message: Message { headline, detail, fixes } }
    };
    report.findings.iter().map(callout).collect()
}

pub fn sites(finding: &Finding) -> Vec<String> {
    let ends_gap = matches!(finding.kind, FindingKind::HostBound { .. });
    let suffix = if ends_gap { ", or just before it" } else { "" };
    finding
        .occurrences
        .sites
        .iter()
        .take(MAX_SITES)
        .map(|(site, _)| format!("{site}{suffix}"))
        .collect()
}

pub fn message(finding: &Finding, program: Program) -> Message {
    let mut message = explain(&finding.kind, program);
    message.fixes.extend(advice::fix(&finding.kind, program));
    message
}

fn explain(kind: &FindingKind, program: Program) -> Message {
    match *kind {
        FindingKind::Pageable { copies, pinned_rate, run_saving_ns } => {
            let (bytes, rate) = (Bytes(copies.bytes), copies.rate());
            let without_change = format!("Without a code change, saves {}", time(run_saving_ns));
            Message::new(
                format!("Pageable copies: {bytes} at {rate}, where PCIe can do {pinned_rate}."),
                "cudaMemcpy stages pageable memory through a pinned buffer, on one thread.",
            )
            .fix_if(run_saving_ns > 0, without_change, "busway run -- COMMAND")
        }
        FindingKind::SmallCopies(Copies { count, bytes, .. }) => Message::new(
            format!(
                "Small copies: {} in a row, of {} on average.",
                Count(count),
                Bytes(bytes / count.max(1))
            ),
            "Each cudaMemcpy has a fixed overhead, whatever its size. Batch them on the host into one copy.",
        ),
        FindingKind::SyncReadback(Copies { count, bytes, .. }) => Message::new(
            format!(
                "Synchronous readbacks: the host blocked on {} device-to-host (D2H) copies, of {} in all.",
                Count(count),
                Bytes(bytes)
            ),
            "Each one drains the GPU's queue. Unless a value decides what runs next, keep it on the GPU and read them all at the end.",
        ),
        FindingKind::NoOverlap { copies, are_kernels_negligible: true } => Message::new(
            format!(
                "No overlap: {} of copies run in series with the host's own work.",
                Bytes(copies.bytes)
            ),
            "From pinned memory, a copy can run while the host prepares the next, if that is in another buffer.",
        ),
        FindingKind::NoOverlap { copies, are_kernels_negligible: false } => Message::new(
            format!(
                "No overlap: {} of copies run in series with the kernels.",
                Bytes(copies.bytes)
            ),
            "From pinned memory, the next batch can arrive while this one computes, unless it depends on this one's result.",
        ),
        FindingKind::RepeatedUpload { copies: Copies { count, bytes, .. }, distinct } => {
            Message::new(
                format!(
                    "Repeated uploads: {} in {} host-to-device (H2D) copies had been sent to the same GPU before.",
                    Bytes(bytes),
                    Count(count)
                ),
                format!(
                    "Send the data once and keep it there, which takes {distinct}. If a kernel overwrites it, copy it on the GPU."
                ),
            )
        }
        FindingKind::RoundTrip { reuploaded, unchanged } => round_trip(reuploaded, unchanged),
        FindingKind::ZeroCopy(ref found) => zero_copy(found),
        FindingKind::DeviceMemory(ref found) => device_memory(found),
        FindingKind::SlowLink { rate, expected } => Message::new(
            format!("Slow PCIe link: pinned copies reach {rate}, where {expected} is expected."),
            "The cause can be the slot, a remote NUMA node, or other devices on the same link.",
        )
        .fix("Find the bottleneck, on that machine", "busway check"),
        FindingKind::LinkSaturated(copies) => Message::new(
            format!(
                "PCIe is saturated: {} of pinned copies at {} take longer than the kernels.",
                Bytes(copies.bytes),
                copies.rate()
            ),
            "Copy less: keep data resident, use narrower types, compress it, or overlap with the other direction. Or get a faster link, more VRAM or more GPUs.",
        ),
        FindingKind::PinChurn { idle, calls } => Message::new(
            format!(
                "Pinning: the GPU idled for {idle} during {calls} calls that pin or unpin memory."
            ),
            "Pinning costs far more than the copy that it speeds up. Do it once, and reuse the buffer.",
        ),
        FindingKind::AllocChurn { idle, calls } => Message::new(
            format!(
                "Allocation: the GPU idled for {idle} during {calls} calls that allocate or free its memory."
            ),
            "Freeing also waits for the whole GPU.",
        ),
        FindingKind::PageMigration(copies) => Message::new(
            format!(
                "Page migration: {} moved in {} migrations, at {}.",
                Bytes(copies.bytes),
                Count(copies.count),
                copies.rate()
            ),
            "Managed memory migrates on page faults, and each stalls its kernel.",
        ),
        FindingKind::PeerTraffic { share } => Message::new(
            format!(
                "Communication: for {} of the time this GPU only communicated with, or waited for, other GPUs.",
                percent(share)
            ),
            "A collective's time includes waiting for the slowest rank. Overlap it with compute, send less often, or check the path between the GPUs.",
        ),
        FindingKind::DataLoading { share, mostly } => data_loading(share, mostly),
        FindingKind::HostWork { share, task } => host_work(share, task),
        FindingKind::LaunchBound { share, mean_kernel, .. } => Message::new(
            format!("Launch overhead: for {} of the time the GPU was idle between short kernels, of {mean_kernel} on average.", percent(share)),
            match program.has_own_graphs() {
                true => "The GPU finishes each kernel before the next is ready. Fuse them, or use larger batches.",
                false => "The GPU finishes each kernel before the next is ready. Launch many at once as a CUDA graph, fuse them, or use larger batches.",
            },
        ),
        FindingKind::GpuShared { share } => Message::new(
            format!("Shared GPU: for {} of the time work was queued, and the GPU did not start it.", percent(share)),
            "Usually another process had the GPU. It looks the same if the trace lacks some of this program's kernels, or if a stream waits for a host function or another process.",
        )
        .fix("List the GPU's processes, on that machine", "nvidia-smi"),
        FindingKind::HostBound { share } => Message::new(
            format!(
                "Waiting for the host: for {} of the time the GPU was idle, and no copy was the cause.",
                percent(share)
            ),
            "A faster link would not help. The trace has no stack for this time, so it does not show what the host was doing.",
        ),
    }
}

fn data_loading(share: f64, mostly: Loading) -> Message {
    let (activity, detail) = match mostly {
        Loading::NoWorkers => (
            "made the next batch itself",
            "The DataLoader has no workers. With them, batches are made while the GPU computes.",
        ),
        Loading::Reading => (
            "read the next batch's files itself",
            "The DataLoader has no workers, and most of its time is in reads. Read on many workers, from a local disk, or from fewer and larger files.",
        ),
        Loading::SlowWorkers => (
            "waited for the DataLoader's workers",
            "They make batches more slowly than the GPU uses them, so no other fix helps until they are faster. More workers help only while cores are free. Otherwise decode or augment once, or on the GPU.",
        ),
        Loading::Receiving => (
            "took batches over from the DataLoader's workers",
            "Each tensor comes through shared memory. With pinning, another thread receives them.",
        ),
        Loading::StartingWorkers => (
            "started or stopped the DataLoader's workers",
            "By default that happens in every epoch.",
        ),
    };
    let headline = format!(
        "Data loading: for {} of the time the GPU was idle while the program {activity}.",
        percent(share)
    );
    Message::new(headline, detail)
}

fn host_work(share: f64, task: HostTask) -> Message {
    let (activity, detail) = match task {
        HostTask::Saving => (
            "saved a checkpoint",
            "That includes its D2H copies. Save less often, or copy the state to the host and write it on another thread.",
        ),
        HostTask::Logging => ("wrote logs", "Log less often, or on another thread."),
        HostTask::Tokenising => ("ran a tokeniser", "Tokenise whole batches, ahead of the loop."),
        HostTask::CollectingGarbage => {
            ("collected garbage", "Each full collection visits every Python object.")
        }
        HostTask::Compiling => (
            "compiled or tuned kernels",
            "If that recurs, it is usually for a new shape. Pad to a few shapes.",
        ),
        HostTask::Waiting => (
            "waited for another thread or rank",
            "The cause is in whatever it waits for. For a rank, report on all the ranks' traces together.",
        ),
        HostTask::WaitingForOtherGpu => (
            "waited for this program's other GPUs",
            "The GPUs take turns. Split the batch so that each has work, or use fewer of them.",
        ),
        HostTask::Operators => (
            "was inside the framework's operators",
            "An operator's first call loads or tunes its kernels, so trace later steps. If it recurs, the operator runs on the CPU or meets new shapes.",
        ),
        HostTask::Other => (
            "ran its own code",
            "Make it faster, take it out of the loop, or run it on another thread while the GPU works.",
        ),
    };
    let headline = format!(
        "Host work: for {} of the time the GPU was idle while the host {activity}.",
        percent(share)
    );
    Message::new(headline, detail)
}

fn round_trip(reuploaded: Copies, unchanged: Copies) -> Message {
    let parts = [
        (reuploaded, "went device-to-host (D2H) and then back to a GPU"),
        (unchanged, "came back from the GPU unchanged"),
    ];
    let parts = parts.iter().filter(|(copies, _)| copies.count > 0);
    let parts = parts.map(|(copies, what)| format!("{} {what}", Bytes(copies.bytes)));
    Message::new(
        format!("Round trips: {}.", joined(parts, ", and ")),
        "Nothing changed the data on its way. Unless it leaves to free the GPU's memory, keep it where it is. To another GPU, copy it directly.",
    )
}

fn name_of(kernels: &Kernels) -> String {
    let others = (kernels.others.0 > 0).then(|| format!(" and {} more", kernels.others));
    truncated(&kernels.traffic.name, MAX_KERNEL_NAME) + &or_blank(others)
}

fn zero_copy(found: &ZeroCopy) -> Message {
    let system = found.kernels.traffic.system;
    let mut headline = format!(
        "Zero-copy: {} loaded {} and stored {} over PCIe, at {} of its bandwidth.",
        name_of(&found.kernels),
        Bytes(system.loaded_bytes),
        Bytes(system.stored_bytes),
        percent(system.share.unwrap_or(0.0))
    );
    if found.is_uncoalesced {
        headline += " The accesses are small and uncoalesced, which is the worst case for PCIe.";
    }
    headline.extend(found.rereads.map(|rereads| match rereads {
        Rereads::WithinLaunch(times) => format!(" It reads the same data again: one launch loads {times:.1} times all the pinned memory."),
        Rereads::AcrossLaunches(times) => format!(" It reads the same buffers again: its launches load {times:.1} times all the pinned memory."),
    }));
    let detail = format!(
        "Keep the data in device memory. Copying it there takes up to {}, each time that the host changes it.",
        found.copy_time
    );
    Message::new(headline, detail)
}

fn device_memory(found: &DeviceMemory) -> Message {
    let (symptom, detail) = match found.remedy {
        Remedy::Coalesce => (
            "Its loads are uncoalesced, so most of each fetch is wasted.",
            "Have neighbouring threads read neighbouring addresses. The saving assumes that they all can.",
        ),
        Remedy::Reuse => (
            "One launch reads more than the program has allocated, so it rereads data.",
            "Reuse it from registers, shared memory or L2 while it is there. The saving assumes that each byte is read once.",
        ),
        Remedy::NarrowTypes => (
            "Nothing shows those bytes to be uncoalesced or read twice.",
            "Move fewer bytes, with narrower or packed data or fused kernels. Or share the work among more GPUs. The saving assumes half the bytes.",
        ),
    };
    let hits =
        found.kernels.traffic.l2_hit_rate.map(|rate| format!(", with {} L2 hits", percent(rate)));
    let headline = format!(
        "Device memory is the limit: {} moved {} at {} of its bandwidth{}. {symptom}",
        name_of(&found.kernels),
        found.dram_bytes,
        percent(found.bandwidth_share),
        or_blank(hits)
    );
    Message::new(headline, detail)
}
