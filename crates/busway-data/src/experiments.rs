//! The results of `bench matmul`, `overlap`, `jitter` and `llm`.
//!
//! They are part of a saved machine, so a field may be added, with a default, but none may change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Nanos, stats::Timing};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Experiments {
    /// The index of the GPU that the experiments ran on.
    pub gpu: Option<usize>,
    /// The smallest matrix product comes first.
    pub products: Vec<Workload>,
    /// An elementwise sum, which has too little arithmetic to pay for its copies.
    pub sum: Option<Workload>,
    pub overlap: Vec<OverlapTimes>,
    pub jitter: Option<Jitter>,
    pub llm: Option<Llm>,
}

impl Experiments {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// An operation on two square float32 matrices that start on the host, where the result returns.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    /// The number of rows, and of columns.
    pub size: u32,
    /// The H2D copies, the kernel and the D2H copy, with pageable memory.
    pub up: Timing,
    pub compute: Timing,
    pub down: Timing,
    /// The same operation on all of the host's cores.
    pub cpu: Option<Timing>,
    pub strategies: BTreeMap<Strategy, Timing>,
}

/// Where the matrices are kept, and how they are copied.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    Pageable,
    Pinned,
    ZeroCopy,
    Managed,
    DoubleBuffered,
    Engine,
    Pipeline,
    Resident,
}

impl Strategy {
    pub const ALL: [Self; 8] = [
        Self::Pageable,
        Self::Pinned,
        Self::ZeroCopy,
        Self::Managed,
        Self::DoubleBuffered,
        Self::Engine,
        Self::Pipeline,
        Self::Resident,
    ];

    pub fn id(self) -> &'static str {
        [
            "pageable",
            "pinned",
            "zero-copy",
            "managed",
            "double-buffered",
            "engine",
            "pipeline",
            "resident",
        ][self as usize]
    }
}

/// Batches that the CPU prepares and the GPU computes, at one ratio of their times.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OverlapTimes {
    /// The target ratio of CPU time to GPU time.
    pub ratio: [u32; 2],
    pub batches: u32,
    /// These three time one batch's stages, each alone.
    pub cpu: Timing,
    pub copy: Timing,
    pub gpu: Timing,
    /// These three time all the batches.
    pub serial: Timing,
    pub interleaved: Timing,
    pub double_buffered: Timing,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Jitter {
    /// The cores that the process may use and those that it was pinned to, as Linux CPU lists.
    pub allowed_cpus: String,
    pub pinned_cpus: String,
    pub trials: Vec<Trials>,
}

/// One kind of work under one load. Each round has several samples, unpinned (`free`) and pinned.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trials {
    /// `transfer`, `gpu` or `cpu`.
    pub work: String,
    pub has_neighbour: bool,
    #[serde(rename = "free_ns")]
    pub free: Vec<Vec<Nanos>>,
    #[serde(rename = "pinned_ns")]
    pub pinned: Vec<Vec<Nanos>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Llm {
    /// `Ollama` or `llama-server`.
    pub server: String,
    pub model: String,
    /// This includes the output layer, as Ollama's `num_gpu` does.
    pub layers: Option<u32>,
    /// The placement that the server chooses by default.
    pub usual: Placement,
    pub sweep: Vec<Placement>,
    pub concurrency: Vec<Concurrent>,
}

/// A model, with some of its layers on the GPU.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub gpu_layers: Option<u32>,
    pub load: Option<Timing>,
    pub bytes: Option<Bytes>,
    pub bytes_in_vram: Option<Bytes>,
    pub prompt_tokens: u64,
    /// This and `decode` are times per token.
    pub prefill: Timing,
    pub decode: Timing,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Concurrent {
    pub requests: u32,
    /// The wall time divided by the tokens of all the requests.
    pub token: Timing,
}
