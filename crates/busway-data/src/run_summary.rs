//! What `busway run` did to a command's copies.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Count, Nanos};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RunSummary {
    /// Processes of the command that started CUDA.
    pub cuda_processes: Count,
    /// Why CUDA could not start, if that is known.
    pub cuda_error: Option<String>,
    pub taken_over: TakenOver,
    /// The calls to `cuMemHostAlloc` that busway answered.
    #[serde(default)]
    pub pinned_allocations: Copies,
    #[serde(default)]
    pub mapped_files: MappedFiles,
    /// The reason with the most bytes comes first.
    pub left_alone: Vec<LeftAlone>,
    /// How often the driver resolved a copy function to an entry point that busway does not know.
    pub unknown_entry_points: Count,
    /// This is present only with `--verify`.
    pub verification: Option<Verification>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TakenOver {
    pub uploads: Copies,
    pub downloads: Copies,
    /// H2D copies straight from a mapped file's pinned pages.
    pub file_uploads: Copies,
    /// Short copies in either direction that followed closely on others.
    pub copies_in_runs: Copies,
    /// 2D and 3D copies in either direction.
    pub strided_copies: Copies,
    /// `memcpy` and `memmove` into or out of pinned memory.
    pub host_copies: Copies,
    /// `memset` of fresh buffers.
    pub host_fills: Copies,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct MappedFiles {
    pub pinned_bytes: Bytes,
    /// The uploads from mapped files that were staged or left alone instead, with the most bytes first.
    pub not_in_place: Vec<LeftAlone>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Copies {
    pub count: Count,
    pub bytes: Bytes,
    /// The total time of the copies, without their waits for earlier GPU work.
    #[serde(rename = "dur_ns")]
    pub time: Nanos,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LeftAlone {
    pub id: String,
    pub reason: String,
    pub count: Count,
    pub bytes: Bytes,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    pub equal: Count,
    pub different: Count,
}
