//! A buffer's trip to the GPU and back, by each route.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Nanos, stats::Timing};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RoundTrip {
    pub gpu: String,
    pub bytes: Bytes,
    /// Threads that shared each of the engine's copies.
    pub threads: usize,
    /// From ordinary memory and back into newly allocated memory, by the driver.
    pub plain: Legs,
    /// The same through busway's engine.
    pub engine: Legs,
    /// Why the engine handed a copy to the driver, if it did.
    pub engine_bypass: Option<String>,
    /// From and to pinned memory: the link's own rate.
    pub pinned: Legs,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Legs {
    pub up: Timing,
    pub down: Timing,
}

impl Legs {
    pub fn total(&self) -> Nanos {
        [self.up.median, self.down.median].into_iter().sum()
    }
}
