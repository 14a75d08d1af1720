//! Tells busway's recorder which driver calls belong to one copy of the program's.

use std::{cell::Cell, time::Instant};

thread_local! {
    /// This count is incremented at the start and the end of each staged copy, and so is odd during one.
    static TAKEOVERS: Cell<u32> = const { Cell::new(0) };
    static STARTED: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Which of this thread's copies the driver is being called for, or zero for none.
#[cfg_attr(busway_preload, unsafe(no_mangle))]
extern "C" fn busway_current_takeover() -> u32 {
    Some(TAKEOVERS.get()).filter(|count| count % 2 == 1).unwrap_or(0)
}

/// For how many nanoseconds this thread has been in its latest copy. A wait for the stream polls, so
/// the recorder sees no call for it.
#[cfg_attr(busway_preload, unsafe(no_mangle))]
extern "C" fn busway_takeover_age() -> u64 {
    STARTED.get().map_or(0, |started| started.elapsed().as_nanos() as u64)
}

pub fn as_one_copy<T>(work: impl FnOnce() -> T) -> T {
    TAKEOVERS.set(TAKEOVERS.get().wrapping_add(1) | 1);
    STARTED.set(Some(Instant::now()));
    let result = work();
    TAKEOVERS.set(TAKEOVERS.get().wrapping_add(1));
    result
}
