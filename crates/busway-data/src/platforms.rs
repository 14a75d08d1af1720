//! Other hardware, as its makers describe it.

use serde::Deserialize;

use crate::Rate;

/// Any field that is left out takes its value from the user's machine.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Platform {
    pub id: String,
    pub name: String,
    pub vram_gib: Option<u64>,
    pub vram_rate: Option<Rate>,
    pub ram_rate: Option<Rate>,
    /// The throughput that copies reach in one direction.
    pub link_rate: Option<Rate>,
    /// The CPU and the GPU share one memory, so nothing is copied and there is nowhere to spill.
    pub is_unified: bool,
    /// The lowest and highest slowdown from keeping that memory coherent.
    pub coherency_cost: Option<[f64; 2]>,
    /// Factors on the rate of work that is bound by that memory.
    pub vram_gain: Option<f64>,
    pub ram_gain: Option<f64>,
    /// The memory is non-volatile, so the weights never have to be loaded.
    pub keeps_weights: bool,
    pub source: String,
}

pub fn all() -> Vec<Platform> {
    serde_json::from_str(include_str!("platforms.json")).expect("the tests read it")
}
