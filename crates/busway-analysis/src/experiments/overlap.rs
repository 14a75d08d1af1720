//! The gain from overlapping CPU and GPU work, beside its theoretical maximum.

use busway_data::{experiments::OverlapTimes, stats::Timing};
use serde::Serialize;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub times: OverlapTimes,
    /// Each saving is a share of the serial time.
    pub interleaved_saving: f64,
    pub double_buffered_saving: f64,
    pub most_saving: f64,
}

pub fn analyse(times: &OverlapTimes) -> Row {
    let (steps, batches) =
        ([times.cpu, times.copy, times.gpu].map(Timing::nanos), f64::from(times.batches.max(1)));
    let (all, slowest) = (steps.iter().sum::<f64>(), steps.into_iter().fold(0.0, f64::max));
    let saving = |overlapped: Timing| 1.0 - overlapped.nanos() / times.serial.nanos();
    Row {
        interleaved_saving: saving(times.interleaved),
        double_buffered_saving: saving(times.double_buffered),
        // The first batch takes the time of all stages, and each later batch that of the slowest
        // stage.
        most_saving: 1.0 - (all + (batches - 1.0) * slowest) / (batches * all),
        times: times.clone(),
    }
}
