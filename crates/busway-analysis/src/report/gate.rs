//! `--fail-above`: a limit on the time that host-device copies leave the GPU waiting.

use super::{single::Report, totals::Device};

#[derive(Debug, Clone, PartialEq)]
pub enum GateFailure {
    /// A recording with `--counters` has no true span.
    HasCounters,
    NoGpuWork,
    /// Both are percentages of the span.
    AboveLimit {
        exposed: f64,
        limit: f64,
    },
    Incomplete {
        file: String,
    },
}

impl Report {
    /// Why the trace fails a limit on exposed host-device copies, which is in percent.
    pub fn gate_failure(&self, limit: f64) -> Option<GateFailure> {
        let share = |device: &Device| {
            100.0 * device.host_copy_exposed_ns as f64 / device.span_ns.max(1) as f64
        };
        match self.devices.iter().map(share).reduce(f64::max) {
            _ if self.buffers.is_some() => Some(GateFailure::HasCounters),
            None => Some(GateFailure::NoGpuWork),
            Some(exposed) if exposed > limit => Some(GateFailure::AboveLimit { exposed, limit }),
            Some(_) => self
                .incomplete_files
                .first()
                .map(|file| GateFailure::Incomplete { file: file.clone() }),
        }
    }
}
