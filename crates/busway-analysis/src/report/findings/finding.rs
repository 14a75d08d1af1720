//! The findings that a trace can have.

use busway_data::{Bytes, Count, Intervals, Nanos, Rate};

use crate::report::{
    buffers::KernelTraffic,
    idle::{HostTask, Loading},
    totals::Copies,
};

#[derive(Debug, Clone, PartialEq)]
pub struct Finding {
    pub kind: FindingKind,
    /// The predicted saving. Savings of different findings overlap, so they do not add up.
    pub saving_ns: i64,
    pub occurrences: Occurrences,
}

/// Where a finding is in the program and in the trace.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Occurrences {
    /// The source lines or operators involved, each with its time, the most costly first.
    pub sites: Vec<(String, i64)>,
    pub spans: Intervals,
}

#[derive(Debug, Clone, PartialEq)]
pub enum FindingKind {
    /// `run_saving_ns` is the predicted saving under `busway run`.
    Pageable {
        copies: Copies,
        pinned_rate: Rate,
        run_saving_ns: i64,
    },
    SmallCopies(Copies),
    SyncReadback(Copies),
    /// If the kernels are negligible, the copies can overlap only with the host's work.
    NoOverlap {
        copies: Copies,
        are_kernels_negligible: bool,
    },
    /// `distinct` is the device memory that keeping the data resident would take.
    RepeatedUpload {
        copies: Copies,
        distinct: Bytes,
    },
    /// `reuploaded` went D2H and then H2D again. `unchanged` went H2D and came back the same.
    RoundTrip {
        reuploaded: Copies,
        unchanged: Copies,
    },
    ZeroCopy(ZeroCopy),
    DeviceMemory(DeviceMemory),
    SlowLink {
        rate: Rate,
        expected: Rate,
    },
    LinkSaturated(Copies),
    PinChurn {
        idle: Nanos,
        calls: Count,
    },
    AllocChurn {
        idle: Nanos,
        calls: Count,
    },
    PageMigration(Copies),
    /// `share` is a share of the span.
    PeerTraffic {
        share: f64,
    },
    /// `mostly` is the largest part of the wait.
    DataLoading {
        share: f64,
        mostly: Loading,
    },
    LaunchBound {
        share: f64,
        mean_kernel: Nanos,
        /// Whether most of the time is in a PyTorch program's code outside its model.
        is_outside_model: bool,
    },
    HostWork {
        share: f64,
        task: HostTask,
    },
    GpuShared {
        share: f64,
    },
    /// The sites are ranges, or the lines that ended the idle gaps.
    HostBound {
        share: f64,
    },
}

/// The kernels that a finding is about.
#[derive(Debug, Clone, PartialEq)]
pub struct Kernels {
    /// Their total traffic, under the name of the kernel that would save the most.
    pub traffic: Box<KernelTraffic>,
    /// How many other kernel names the total includes.
    pub others: Count,
}

/// Kernels that access pinned host memory over PCIe.
#[derive(Debug, Clone, PartialEq)]
pub struct ZeroCopy {
    pub kernels: Kernels,
    pub is_uncoalesced: bool,
    pub rereads: Option<Rereads>,
    /// The most that copying the data to the GPU would take.
    pub copy_time: Nanos,
}

/// How many times the kernels load all the pinned memory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rereads {
    WithinLaunch(f64),
    AcrossLaunches(f64),
}

/// Kernels that are bound by the bandwidth of device memory.
#[derive(Debug, Clone, PartialEq)]
pub struct DeviceMemory {
    pub kernels: Kernels,
    pub dram_bytes: Bytes,
    pub bandwidth_share: f64,
    pub remedy: Remedy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remedy {
    Coalesce,
    Reuse,
    NarrowTypes,
}

impl Finding {
    /// The stable name that the docs and the JSON use.
    pub fn id(&self) -> &'static str {
        match self.kind {
            FindingKind::Pageable { .. } => "pageable",
            FindingKind::SmallCopies(_) => "small-copies",
            FindingKind::SyncReadback(_) => "sync-readback",
            FindingKind::NoOverlap { .. } => "no-overlap",
            FindingKind::RepeatedUpload { .. } => "repeated-upload",
            FindingKind::RoundTrip { .. } => "round-trip",
            FindingKind::ZeroCopy(_) => "zero-copy",
            FindingKind::DeviceMemory(_) => "device-memory",
            FindingKind::SlowLink { .. } => "slow-link",
            FindingKind::LinkSaturated(_) => "link-saturated",
            FindingKind::PinChurn { .. } => "pin-churn",
            FindingKind::AllocChurn { .. } => "alloc-churn",
            FindingKind::PageMigration(_) => "page-migration",
            FindingKind::PeerTraffic { .. } => "peer-traffic",
            FindingKind::DataLoading { .. } => "data-loading",
            FindingKind::LaunchBound { .. } => "launch-bound",
            FindingKind::HostWork { .. } => "host-work",
            FindingKind::GpuShared { .. } => "gpu-shared",
            FindingKind::HostBound { .. } => "host-bound",
        }
    }

    /// `--counters` leaves the durations of GPU work as they are, but distorts gaps and overlap.
    pub(super) fn is_valid_under_counters(&self) -> bool {
        use FindingKind::*;
        matches!(
            self.kind,
            ZeroCopy(_)
                | DeviceMemory(_)
                | Pageable { .. }
                | SlowLink { .. }
                | PageMigration(_)
                | RepeatedUpload { .. }
                | RoundTrip { .. }
        )
    }
}
