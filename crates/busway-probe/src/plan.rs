//! What to measure: the GPUs, the cases, their sizes and the experiments.

use std::path::Path;

use busway_data::{Bytes, cases};

/// Called as each case starts, with the number of cases done, the total, and the case's name.
pub type Progress<'a> = &'a dyn Fn(usize, usize, &str);

pub struct Probe<'a> {
    pub gpus: &'a [usize],
    pub plan: Plan,
    /// Whether to load a GPU that another program is using.
    pub loads_busy: bool,
    /// `/`, or a copy of its `proc` and `sys`.
    pub root: &'a Path,
    pub progress: Progress<'a>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Experiment {
    Matmul,
    Overlap,
    Jitter,
}

pub struct ExperimentPlan<'a> {
    pub chosen: &'a [Experiment],
    /// The matrices' row counts. Each is a multiple of 8, up to 16,384.
    pub sizes: &'a [usize],
    pub loads_busy: bool,
    pub progress: Progress<'a>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sizes {
    /// From 4 B to 1 GiB for the cases that sweep over sizes, and 256 MiB for the rest.
    Sweep,
    One(Bytes),
    /// One size that takes this link a few milliseconds.
    Quick,
}

#[derive(Debug, Clone)]
pub struct Plan {
    pub cases: Vec<&'static str>,
    pub sizes: Sizes,
}

impl Plan {
    /// What `busway check` needs.
    pub fn check() -> Self {
        use cases::*;
        let single = [
            UP_PINNED,
            DOWN_PINNED,
            UP_PAGEABLE,
            DOWN_PAGEABLE,
            UP_ENGINE,
            DOWN_ENGINE,
            DEVICE_READ,
            HOST_COPY,
        ];
        Self {
            cases: [&single[..], &[NUMA_UP, NUMA_DOWN, PEER_DIRECT, ALL_UP, ALL_DOWN]].concat(),
            sizes: Sizes::Quick,
        }
    }

    /// Loads no GPU.
    pub fn passive() -> Self {
        Self { cases: Vec::new(), sizes: Sizes::Quick }
    }

    /// The case of this name, or else the cases with these parts in theirs, such as `pinned` or `both/up`.
    pub fn matching(pattern: &str) -> Vec<&'static str> {
        let pattern = pattern.trim().trim_matches(['*', '/']).to_lowercase();
        let names = || cases::ALL.iter().map(|case| case.0);
        match names().find(|&name| name == pattern) {
            Some(name) => vec![name],
            None => names()
                .filter(|name| format!("/{name}/").contains(&format!("/{pattern}/")))
                .collect(),
        }
    }
}
