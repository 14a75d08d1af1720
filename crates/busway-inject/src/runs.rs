//! Notices when a thread makes one pageable copy straight after another.
//!
//! A short copy ends before a sleeping worker could wake. In a run, workers stay awake between copies.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use busway_tensors::thresholds::{MAX_RUN_COPY_LEN, MAX_RUN_GAP_NS, MIN_RUN_COPIES};

thread_local! {
    static COPIES: Cell<u32> = const { Cell::new(0) };
    static LAST_RETURN: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Notes the start of a copy, and says whether to treat it as part of a run.
pub fn continues_with(len: usize) -> bool {
    let is_close = |last: Instant| last.elapsed() <= Duration::from_nanos(MAX_RUN_GAP_NS);
    let earlier = if LAST_RETURN.get().is_some_and(is_close) { COPIES.get() } else { 0 };
    COPIES.set(earlier.saturating_add(1));
    COPIES.get() >= MIN_RUN_COPIES && len <= MAX_RUN_COPY_LEN
}

pub fn note_return() {
    LAST_RETURN.set(Some(Instant::now()));
}
