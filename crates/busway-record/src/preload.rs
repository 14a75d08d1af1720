//! Asks the library that `--accelerate` preloads which driver calls are its own.
//!
//! That library replaces one pageable copy with many calls through a pinned staging buffer. The
//! recording's format calls such a staged copy a takeover.

use std::sync::OnceLock;

use crate::{clock::now, symbols::symbol};

static CURRENT_ID: OnceLock<Option<extern "C" fn() -> u32>> = OnceLock::new();
static ELAPSED_NANOS: OnceLock<Option<extern "C" fn() -> u64>> = OnceLock::new();

/// Looks up the library's two functions, which are absent without `--accelerate`.
pub fn find_symbols() {
    // SAFETY: these are the functions' types in `busway-inject`.
    unsafe {
        CURRENT_ID.get_or_init(|| symbol(c"busway_current_takeover"));
        ELAPSED_NANOS.get_or_init(|| symbol(c"busway_takeover_age"));
    }
}

/// Returns the ID of the staged copy that this thread is making, which all its driver calls share.
#[inline]
pub fn staged_copy_id() -> Option<u32> {
    Some(CURRENT_ID.get().copied().flatten()?()).filter(|&id| id != 0)
}

/// Returns the time at which this thread's latest staged copy began.
pub fn staged_copy_start() -> Option<i64> {
    let elapsed = ELAPSED_NANOS.get().copied().flatten()?;
    Some(now() - elapsed() as i64)
}
