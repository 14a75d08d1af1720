//! The times of an H2D copy and a D2H copy of one buffer, by each method.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Nanos, stats::Timing};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RoundTrip {
    pub gpu: String,
    pub bytes: Bytes,
    /// Threads that shared each of the engine's copies.
    pub threads: usize,
    /// The driver's copies, from pageable memory and back into newly allocated memory.
    pub plain: CopyTimes,
    /// The same copies through busway's engine.
    pub engine: CopyTimes,
    /// Why the engine handed a copy to the driver, if it did.
    pub engine_bypass: Option<String>,
    /// Copies from and to pinned memory, which reach the PCIe bandwidth.
    pub pinned: CopyTimes,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct CopyTimes {
    pub up: Timing,
    pub down: Timing,
}

impl CopyTimes {
    pub fn total(&self) -> Nanos {
        [self.up.median, self.down.median].into_iter().sum()
    }
}
