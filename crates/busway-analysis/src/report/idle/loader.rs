//! Finds the time in which a DataLoader's workers set the program's pace.

use busway_data::trace::{Activity, Trace};

use super::{
    gaps::{Cause, Gap},
    tasks::Loading,
};
use crate::report::steps::typical_step_in;

/// Taking a batch that is ready is quicker than this.
const MIN_WAIT: i64 = 3_000_000;
/// Workers deliver in turns, so a program that is ahead of them waits at least once in as many steps
/// as there are workers. Waits that are further apart are the starts of epochs.
const MAX_STEPS_BETWEEN_WAITS: i64 = 20;

/// The time between waits that follow each other closely, in which the workers were never ahead.
pub fn paced_by_loader(trace: &Trace, steady: &[Activity], gaps: &[Gap]) -> i64 {
    let waits = gaps.chunk_by(|a, b| a.cause == b.cause && a.span[1] == b.span[0]);
    let ends = waits.filter_map(|parts| {
        let (start, end) = (parts[0].span[0], parts[parts.len() - 1].span[1]);
        match parts[0].cause {
            Cause::DataLoading(Loading::SlowWorkers) if end - start >= MIN_WAIT => Some(Some(end)),
            Cause::DataLoading(Loading::StartingWorkers) => Some(None),
            _ => None,
        }
    });
    let ends = Vec::from_iter(ends);
    let Some([start, end]) = (ends.len() > 2).then(|| typical_step_in(trace, steady)).flatten()
    else {
        return 0;
    };
    let intervals = ends.windows(2).filter_map(|pair| Some(pair[1]? - pair[0]?));
    intervals.filter(|interval| interval / MAX_STEPS_BETWEEN_WAITS <= end - start).sum()
}
