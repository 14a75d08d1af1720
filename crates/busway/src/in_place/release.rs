//! Unpins retired files without deadlocking the program.
//!
//! `cuMemHostUnregister` waits for all work on the GPU, and blocks other threads' CUDA calls meanwhile.
//! Work that waits for one of those calls would never end. So busway first holds back the calls that
//! queue such work, and waits a limited time for the GPU to fall idle. It unpins only if that happens.

use std::{
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use busway_cuda::{Context, Event, RelaxedCapture};
use busway_host::{fork, workers::Backoff};

use super::{
    NotInPlace, budget::PINNED, captures, monitor, pinned_file::PinnedFile, sources::Sources,
};
use crate::staging::wait_for;

/// How long nothing is pinned after memory has run short.
const PAUSE: Duration = Duration::from_secs(10);

/// Even on an idle GPU, an event takes some microseconds to complete.
const IDLE_WAIT: Duration = Duration::from_micros(100);

/// How long the program's launches are held back when memory is short.
const URGENT_WAIT: Duration = Duration::from_secs(1);

/// Whoever unpins holds it for writing. It is taken before the lock on the sources. Nothing ever waits
/// in line to write, since that would block launches that a reader's work may be waiting for.
static UNPINNING: RwLock<()> = RwLock::new(());

#[inline]
pub fn has_pinned_files() -> bool {
    PINNED.load(SeqCst) > 0 && !fork::is_child()
}

/// Keeps busway from unpinning. Hold it around a call whose work could wait for a later call.
pub fn postpone() -> Option<RwLockReadGuard<'static, ()>> {
    has_pinned_files().then(|| UNPINNING.read().unwrap_or_else(PoisonError::into_inner))
}

/// Tries to unpin every file now, because memory is short. Returns whether it unpinned any.
pub fn unpin_all() -> bool {
    if !has_pinned_files() {
        return false;
    }
    let (_relaxed, before) = (RelaxedCapture::enter(), PINNED.load(SeqCst));
    Sources::lock().suspend(NotInPlace::LowMemory, Some(PAUSE));
    let started = Instant::now();
    // A capture cannot be waited for. Unpinning does not disturb it, and memory is needed.
    let is_ready = |context| {
        captures::may_be_under_way(context)
            || falls_idle(context, URGENT_WAIT.saturating_sub(started.elapsed()))
    };
    if let Some(_unpinning) = exclude_launches(URGENT_WAIT)
        && contexts().into_iter().all(is_ready)
    {
        let mut backoff = Backoff::default();
        // An upload that is still returning holds its file for a moment.
        while has_pinned_files() && backoff.idle_time() < Duration::from_millis(10) {
            backoff.pause_unless(unpin_chunk());
        }
    }
    PINNED.load(SeqCst) < before
}

/// Unpins one chunk of a retired file if the GPU is idle, and returns whether it did.
pub(super) fn unpin_if_idle() -> bool {
    let is_ready = |context| !captures::may_be_under_way(context) && falls_idle(context, IDLE_WAIT);
    exclude_launches(Duration::ZERO)
        .is_some_and(|_unpinning| contexts().into_iter().all(is_ready) && unpin_chunk())
}

pub(super) fn wait_for_release(limit: Duration) {
    let mut backoff = Backoff::default();
    while UNPINNING.try_read().is_err() && backoff.idle_time() < limit {
        backoff.pause_unless(false);
    }
}

fn exclude_launches(limit: Duration) -> Option<RwLockWriteGuard<'static, ()>> {
    let mut backoff = Backoff::default();
    loop {
        match UNPINNING.try_write() {
            Ok(guard) => return (!monitor::is_exiting()).then_some(guard),
            Err(_) if backoff.idle_time() >= limit => return None,
            Err(_) => backoff.pause_unless(false),
        }
    }
}

fn contexts() -> Vec<Context> {
    let mut contexts = Vec::from_iter(Sources::lock().files().map(|pinned| pinned.context));
    contexts.dedup();
    contexts
}

fn falls_idle(context: Context, limit: Duration) -> bool {
    let falls_idle = || {
        let _current = context.enter()?;
        // SAFETY: no context can end while launches are excluded.
        let event = unsafe { Event::new(false) }?;
        event.record_all(context)?;
        wait_for(&event, Some(limit.max(IDLE_WAIT)), false)
    };
    falls_idle().is_ok()
}

fn unpin_chunk() -> bool {
    let mut sources = Sources::lock();
    sources.files().for_each(|pinned| pinned.lease.end_if_unused(&pinned.file));
    let is_unused = |it: &PinnedFile| Arc::strong_count(&it.file) == 1 && !it.lease.is_held();
    let Some(index) = sources.retired.iter().position(is_unused) else { return false };
    let mut pinned = sources.retired.swap_remove(index);
    drop(sources);
    let has_unpinned = pinned.context.enter().and_then(|_current| pinned.unpin_one()).is_ok();
    if pinned.has_pins() {
        Sources::lock().retired.push(pinned);
    }
    has_unpinned
}
