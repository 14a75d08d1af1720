//! A GPU's PCIe throughput during one interval of `busway watch`.

use serde::Serialize;

use crate::{Link, Nanos, Rate};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Traffic {
    /// The time since the watch began.
    #[serde(rename = "elapsed_ns")]
    pub elapsed: Nanos,
    pub gpu: usize,
    #[serde(rename = "up_gb_per_s")]
    pub up: Option<Rate>,
    #[serde(rename = "down_gb_per_s")]
    pub down: Option<Rate>,
    /// Whether the rates are scaled up from samples, on a GPU with no byte counters.
    pub is_sampled: bool,
    pub busy_percent: Option<u32>,
    pub link: Option<Link>,
    pub best_link: Option<Link>,
    /// The PCIe replays during this interval.
    pub replays: Option<u64>,
}
