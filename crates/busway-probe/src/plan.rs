//! Which cases to run, and at what sizes.

use busway_data::{Bytes, cases};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sizes {
    /// From 4 B to 1 GiB for the cases that draw a curve, and 256 MiB for the rest.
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
        let solo = [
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
            cases: [&solo[..], &[NUMA_UP, NUMA_DOWN, PEER_DIRECT, ALL_UP, ALL_DOWN]].concat(),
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
