//! Learns whether this driver's asynchronous copies from pageable memory block.
//!
//! CUDA promises only that they might. busway waits for a busy stream where drivers are known to, but
//! for a limited time. If the driver then returns ahead of that stream, busway never waits again.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use busway::Waiting;
use busway_cuda::{Event, RelaxedCapture, StreamRef, sys::CUresult};
use busway_host::hook_guard;

static DRIVER_RETURNS_EARLY: AtomicBool = AtomicBool::new(false);

/// `usual`, unless this driver has shown that it does not block.
#[inline]
pub fn waiting(usual: Waiting) -> Waiting {
    if DRIVER_RETURNS_EARLY.load(Relaxed) { Waiting::Never } else { usual }
}

/// Makes the driver's call, and notes if it returned before the stream's earlier work was done.
#[cold]
pub fn observe(stream: StreamRef<'_>, driver: impl FnOnce() -> CUresult) -> CUresult {
    let record_event = || {
        // SAFETY: the program keeps its context alive while it copies.
        let event = unsafe { Event::new(false) }?;
        event.record(stream).map(|()| event)
    };
    let earlier_work = hook_guard(record_event);
    let result = driver();
    hook_guard(|| {
        let _relaxed = RelaxedCapture::enter();
        let is_pending = |event: Event| event.is_complete() == Ok(false);
        if earlier_work.and_then(Result::ok).is_some_and(is_pending)
            && result == CUresult::CUDA_SUCCESS
        {
            DRIVER_RETURNS_EARLY.store(true, Relaxed);
        }
    });
    result
}
