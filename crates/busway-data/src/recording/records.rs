//! The records of a `.busway` file.
//!
//! They are encoded with postcard, which goes by position. The order of the variants and fields is
//! therefore the format: add variants at the end, and change nothing else.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use crate::{
    counters::{Allocated, Counts},
    trace::Framework,
};

/// Identifies a string or a stack within one process.
pub type Id = u32;

/// Each record has a time, in nanoseconds on the host's monotonic clock.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Record {
    /// The first record of a process.
    Process {
        pid: u32,
        rank: Option<u32>,
        framework: Option<Framework>,
    },
    /// The last record of a process, unless it was killed.
    End,
    /// How many of the process's records were lost. It has a fixed size so that it can be rewritten
    /// on a full disk.
    Dropped([u8; 8]),
    Warning(String),
    /// Gives an id its text. For the id of a stack, this is the line that the stack stands for.
    Name {
        id: Id,
        text: String,
    },
    /// Native return addresses, innermost first, each as a file's name and an offset in that file.
    Stack {
        id: Id,
        frames: Vec<(Id, u64)>,
    },
    Gpu {
        device: u32,
        name: String,
        address: String,
    },
    /// A `Machine`, as JSON.
    Machine(String),
    /// A kernel, with its mangled name.
    Kernel {
        work: GpuWork,
        name: Id,
    },
    Memset {
        work: GpuWork,
    },
    /// The kinds of the copy and of its memory are CUPTI's numbers.
    Copy {
        work: GpuWork,
        kind: u8,
        from: u8,
        to: u8,
        bytes: u64,
    },
    /// A migration of managed memory. The kind is CUPTI's number for the counter.
    Migration {
        duration: u64,
        device: u32,
        kind: u8,
        address: u64,
        bytes: u64,
    },
    Call(Call),
    RangeStart {
        key: RangeKey,
        thread: u32,
        name: Id,
    },
    RangeEnd {
        key: RangeKey,
    },
    /// The process hashes its copies.
    Hashing,
    Hashed(Hashed),
    Counted(Counted),
    /// The source of a call's copy is in a mapped file that could be pinned, from this offset on.
    FileSource {
        correlation: u32,
        /// This tells the process's files apart.
        file: u64,
        offset: u64,
    },
    /// A frame of a sampled stack. Its id stands for its callers too. This is the first variant that
    /// only format 2 has.
    Frame {
        id: Id,
        caller: Option<Id>,
        location: Location,
    },
    /// A thread's stack at this time. A thread that is outside Python has none.
    Sample {
        thread: u32,
        frame: Option<Id>,
    },
    /// The function at a sampled address and those inlined there, outermost first. Each has its name
    /// and line, and whether it is the user's own.
    Functions {
        file: Id,
        offset: u64,
        functions: Vec<(String, bool)>,
    },
    /// The recording began at this time, in a process that had been using CUDA.
    Resumed,
    /// The recording ended at this time, and the process ran on.
    Paused,
    /// A `WindowSummary`, as JSON.
    Window(String),
}

/// Where a sampled frame is, as the id of its text or as a return address.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Location {
    User(Id),
    Library(Id),
    /// Garbage collection, or the system call in which the thread is blocked.
    Builtin(Id),
    Address {
        file: Id,
        offset: u64,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct GpuWork {
    pub duration: u64,
    pub device: u32,
    pub stream: u32,
    /// The correlation id of the call that issued it. Every call into CUDA takes the next id,
    /// whether it is recorded or not.
    pub correlation: u32,
}

/// A call into the driver.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub duration: u64,
    pub thread: u32,
    pub function: Id,
    pub correlation: u32,
    pub site: Option<Id>,
    /// The driver calls that `busway run` made for one of the program's copies share this number.
    pub takeover: Option<u32>,
    /// The address and size of what it allocated or pinned.
    pub memory: Option<[u64; 2]>,
}

/// The contents of one copy. Its time is when the hashing began.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Hashed {
    pub duration: u64,
    /// The correlation id of the call, which may have made several copies.
    pub correlation: u32,
    pub bytes: u64,
    /// The hash's key is never saved, so it shows only which copies are equal.
    pub hash: NonZeroU64,
    /// Whether the hashing held up the copy's stream, and not the calling thread.
    pub was_in_stream: bool,
}

/// The counters of one launch, of a kernel or a graph. Its time is that of the launch.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Counted {
    pub device: u32,
    pub correlation: u32,
    /// The kernel's mangled name.
    pub name: Id,
    pub site: Option<Id>,
    pub allocated: Allocated,
    pub counts: Counts,
}

/// What ties the end of an NVTX range to its start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RangeKey {
    Nested { thread: u32, domain: u32 },
    Numbered(u64),
}
