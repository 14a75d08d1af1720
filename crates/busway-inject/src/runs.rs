//! Follows each thread's runs of pageable copies.

use std::{cell::Cell, time::Instant};

use busway_tensors::runs::Runs;

thread_local! {
    static RUNS: Cell<Runs> = const { Cell::new(Runs::NONE) };
    /// What that becomes if the current copy turns out to be of pageable memory.
    static WITH_CURRENT: Cell<Option<Runs>> = const { Cell::new(None) };
    static LAST_RETURN: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Notes the start of a copy, and says whether to treat it as part of a run.
pub fn continues_with(len: usize) -> bool {
    let gap = LAST_RETURN.get().map_or(u64::MAX, |last| last.elapsed().as_nanos() as u64);
    let mut runs = RUNS.get();
    let is_in_run = runs.add(len, gap);
    WITH_CURRENT.set(Some(runs));
    is_in_run
}

pub fn note_return() {
    if let Some(runs) = WITH_CURRENT.take() {
        RUNS.set(runs);
        LAST_RETURN.set(Some(Instant::now()));
    }
}

/// For a copy that was not of pageable memory.
pub fn leave_out() {
    WITH_CURRENT.set(None);
}
