//! What a recording keeps of each earlier window, under `--every`.

use serde::{Deserialize, Serialize};

/// Recordings store this as JSON, so a field may be added only with a default.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct WindowSummary {
    /// The time from the command's start to the window's.
    pub start_ns: i64,
    pub verdict: String,
    pub compute_ns: i64,
    pub transfer_ns: i64,
    pub communication_ns: i64,
    pub host_ns: i64,
    /// On all the GPUs. In a loop, this follows the steps a second.
    pub kernels_per_s: f64,
    pub findings: Vec<FindingSummary>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FindingSummary {
    pub id: String,
    pub saving_ns: i64,
    pub site: Option<String>,
}

impl WindowSummary {
    pub fn has_work(&self) -> bool {
        self.shares() != [0.0; 4]
    }

    /// The shares of the span that compute, transfers, communication and idle time take.
    pub fn shares(&self) -> [f64; 4] {
        let parts = [self.compute_ns, self.transfer_ns, self.communication_ns, self.host_ns];
        let parts = parts.map(|part| part as f64);
        parts.map(|part| part / parts.iter().sum::<f64>().max(1.0))
    }
}
