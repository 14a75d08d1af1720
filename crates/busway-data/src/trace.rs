//! What one process, or one file's processes, did on its GPUs. Times are nanoseconds on the file's clock.

use std::{collections::BTreeMap, num::NonZeroU64, sync::Arc};

use serde::{Deserialize, Serialize, Serializer};

use crate::{
    Intervals,
    counters::{Allocated, Counts},
    history::WindowSummary,
    machine::Machine,
    stacks::Stacks,
};

/// The time from a call to the start of its work, on an idle GPU.
pub const LAUNCH_LATENCY: i64 = 5_000;

/// How the name of each step's range starts, in PyTorch's profiler.
pub const PROFILER_STEP: &str = "ProfilerStep";

/// An index into [`Trace::names`].
pub type Name = u32;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Trace {
    pub source: Source,
    pub rank: Option<u32>,
    /// Only a busway recording has these four.
    pub history: Arc<[WindowSummary]>,
    pub pid: Option<u32>,
    pub framework: Option<Framework>,
    pub machine: Option<Arc<Machine>>,
    pub gpu_names: BTreeMap<u32, String>,
    pub names: Vec<String>,
    /// The activities are sorted by start time.
    pub activities: Vec<Activity>,
    /// The calls are sorted by start time. Launches may be missing.
    pub calls: Vec<Call>,
    /// NVTX ranges and profiler steps.
    pub ranges: Vec<NamedRange>,
    pub stacks: Stacks,
    /// Whether it launches CUDA graphs.
    pub has_graphs: bool,
    /// When the GPU was busy with work that a selection has removed.
    pub left_out: Intervals,
    /// Whether it starts in the middle of a program, and so has no warm-up.
    pub starts_late: bool,
    /// When it ends, if that is in the middle of a program and no work is missing.
    pub ends_at: Option<i64>,
    /// The profiler's own warnings and errors, if it recorded no GPU work.
    pub diagnostics: Vec<String>,
    /// Whether it was recorded with `--contents`.
    pub has_contents: bool,
    /// The counters from `--counters`. Collecting them stops the GPU after each kernel, so all idle
    /// time is cut out of such a trace.
    pub counted: Option<Vec<CountedLaunch>>,
    /// What could not be read.
    pub warnings: Vec<String>,
    /// Whether some of the GPU's work may be missing, as one of the warnings explains.
    pub is_incomplete: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    #[default]
    Kineto,
    Xla,
    Nsight,
    Nvprof,
    Rocprof,
    Recording,
}

/// Recordings store this by position, so the order must not change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Framework {
    PyTorch,
    Jax,
    CuPy,
}

/// Work on a GPU.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Activity {
    pub start: i64,
    pub end: i64,
    pub device: u32,
    /// Streams are numbered within the trace, and no number is shared between devices.
    pub stream: u32,
    pub name: Name,
    /// The call that issued it, as an index into [`Trace::calls`].
    pub call: Option<u32>,
    /// That call's site or, for a migration, where its memory was allocated.
    pub site: Option<Name>,
    pub kind: Work,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    Kernel,
    /// A kernel that communicates with other GPUs.
    Collective,
    Memset,
    Copy(Copy),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Copy {
    pub direction: Direction,
    pub host: HostMemory,
    /// ROCm does not record sizes.
    pub bytes: Option<u64>,
    /// Within one trace, copies with equal contents have equal hashes.
    pub hash: Option<NonZeroU64>,
    /// Where its source is in a mapped file. Only a busway recording has this.
    pub file: Option<FilePosition>,
}

/// A file's number within a trace, and an offset in that file. They share a word, since a trace can
/// have millions of activities.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FilePosition(NonZeroU64);

impl FilePosition {
    const OFFSET_BITS: u32 = 44;

    /// `None` past a million files, or an offset of 16 TiB.
    pub fn new(file: u32, offset: u64) -> Option<Self> {
        let file = (u64::from(file) + 1).checked_mul(1 << Self::OFFSET_BITS)?;
        NonZeroU64::new(file | offset).filter(|_| offset >> Self::OFFSET_BITS == 0).map(Self)
    }

    pub fn file(self) -> u32 {
        (self.0.get() >> Self::OFFSET_BITS) as u32 - 1
    }

    pub fn offset(self) -> u64 {
        self.0.get() % (1 << Self::OFFSET_BITS)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    HostToDevice,
    DeviceToHost,
    MigrationToDevice,
    MigrationToHost,
    MigrationToPeer,
    OnDevice,
    Peer,
    OnHost,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostMemory {
    Pageable,
    Pinned,
    Managed,
    /// Pageable memory that `busway run` copied.
    Staged,
    Unknown,
    /// The copy has no host side.
    None,
}

/// A call into CUDA or HIP.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Call {
    pub start: i64,
    pub end: i64,
    pub thread: u32,
    pub kind: CallKind,
    /// The source line or operator that it came from.
    pub site: Option<Name>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// The launch of a kernel, a graph or a memset.
    Launch,
    /// A copy whose call returns at once, unless its memory is pageable.
    AsyncCopy,
    BlockingCopy,
    Sync,
    AllocatePinned,
    /// Any other pinning or unpinning of host memory.
    Pin,
    /// Allocating or freeing device memory.
    Allocate,
}

/// A kernel or a graph, with what the GPU counted while it ran.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct CountedLaunch {
    pub issued: i64,
    /// The total duration of its kernels.
    pub duration: i64,
    pub kernels: u32,
    pub device: u32,
    pub name: Name,
    pub site: Option<Name>,
    pub counts: Counts,
    pub allocated: Allocated,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct NamedRange {
    pub start: i64,
    pub end: i64,
    pub name: Name,
}

impl CallKind {
    pub fn is_pinning(self) -> bool {
        matches!(self, Self::AllocatePinned | Self::Pin)
    }

    /// Classifies a call by its name in the runtime or driver API of CUDA or HIP.
    pub fn of(name: &str) -> Option<Self> {
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        Some(match () {
            () if has(&["Launch", "Memset"]) => Self::Launch,
            () if has(&["Memcpy"]) => {
                if has(&["Async"]) {
                    Self::AsyncCopy
                } else {
                    Self::BlockingCopy
                }
            }
            () if has(&["Synchronize"]) => Self::Sync,
            () if has(&["HostAlloc", "HostMalloc", "llocHost"]) => Self::AllocatePinned,
            () if has(&["FreeHost", "HostFree", "HostRegister", "HostUnregister"]) => Self::Pin,
            () if has(&["Malloc", "MemAlloc", "Free"]) && !has(&["Async"]) => Self::Allocate,
            () if has(&[
                "cuMemCreate",
                "cuMemMap",
                "cuMemUnmap",
                "cuMemRelease",
                "cuMemSetAccess",
            ]) && !has(&["Async"]) =>
            {
                Self::Allocate
            }
            () => return None,
        })
    }
}

impl Direction {
    pub fn id(self) -> &'static str {
        ["HtoD", "DtoH", "UM_HtoD", "UM_DtoH", "UM_DtoD", "DtoD", "PtoP", "HtoH"][self as usize]
    }

    pub fn is_host_device(self) -> bool {
        self <= Self::MigrationToHost
    }
}

impl HostMemory {
    pub fn id(self) -> &'static str {
        ["pageable", "pinned", "managed", "staged", "unknown", "none"][self as usize]
    }
}

impl Serialize for Direction {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.id().serialize(serializer)
    }
}

impl Serialize for HostMemory {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.id().serialize(serializer)
    }
}

impl Activity {
    pub fn duration(&self) -> i64 {
        self.end - self.start
    }

    pub fn is_kernel(&self) -> bool {
        matches!(self.kind, Work::Kernel | Work::Collective)
    }

    pub fn copy(&self) -> Option<Copy> {
        if let Work::Copy(copy) = self.kind { Some(copy) } else { None }
    }

    /// An explicit H2D or D2H copy, as opposed to a page migration.
    pub fn transfer(&self) -> Option<Copy> {
        self.copy().filter(|copy| copy.direction <= Direction::DeviceToHost)
    }
}

impl Trace {
    pub fn warn_incomplete(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
        self.is_incomplete = true;
    }

    /// When the first GPU work starts. Times shown to users count from here.
    pub fn origin(&self) -> i64 {
        self.activities.first().map_or(0, |first| first.start)
    }

    pub fn name(&self, name: Name) -> &str {
        &self.names[name as usize]
    }

    pub fn call_of(&self, activity: &Activity) -> Option<&Call> {
        activity.call.map(|index| &self.calls[index as usize])
    }
}
