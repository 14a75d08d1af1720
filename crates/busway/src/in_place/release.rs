//! Unpins retired files without deadlocking the program, and the events that its hooks must report.
//!
//! `cuMemHostUnregister` waits for all work on the GPU, and blocks other threads' CUDA calls meanwhile.
//! Work that waits for one of those calls would never end. So the monitor unpins only while the GPU is
//! idle, and the calls that make a stream wait for the host cannot come between its check and its call.

use std::{
    sync::{
        Arc, MutexGuard, PoisonError, RwLock, RwLockReadGuard,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use busway_cuda::{Context, Event, RelaxedCapture};
use busway_host::{fork, workers::Backoff};

use super::{NotInPlace, budget::PINNED, monitor, pinned_file::PinnedFile, sources::Sources};

/// How long nothing is pinned after memory has run short.
pub(super) const PAUSE: Duration = Duration::from_secs(10);

/// Whoever unpins a chunk holds it for writing. It is taken before the lock on the sources.
static UNPINNING: RwLock<()> = RwLock::new(());

/// Graph captures under way, which the check for an idle GPU would invalidate.
static CAPTURES: AtomicUsize = AtomicUsize::new(0);

/// Keeps the monitor from unpinning. Hold it around a call that makes a stream wait for the host.
pub fn postpone() -> Option<RwLockReadGuard<'static, ()>> {
    // A forked child may have inherited the lock from a thread that it does not have.
    (!fork::is_child()).then(|| UNPINNING.read().unwrap_or_else(PoisonError::into_inner))
}

/// Call it before a capture can begin.
pub fn note_capture() {
    let _postponed = postpone();
    CAPTURES.fetch_add(1, SeqCst);
}

/// Call it once such a capture has ended, or has failed to begin.
pub fn note_capture_end() {
    let _ = CAPTURES.fetch_update(SeqCst, SeqCst, |captures| captures.checked_sub(1));
}

/// Keeps busway away from every pinned file during a call that may end a context. Uploads in other
/// contexts are staged meanwhile.
pub struct ContextEnd {
    sources: Option<MutexGuard<'static, Sources>>,
    _postponed: Option<RwLockReadGuard<'static, ()>>,
}

impl ContextEnd {
    pub fn begin() -> Self {
        let _postponed = postpone();
        Self { sources: (PINNED.load(SeqCst) > 0).then(Sources::lock), _postponed }
    }

    /// Forgets whatever was pinned in a context that has ended.
    pub fn finish(mut self) {
        let Some(sources) = &mut self.sources else { return };
        for source in &mut sources.list {
            source.pinned.take_if(|pinned| !pinned.has_context());
        }
        sources.retired.retain_mut(PinnedFile::has_context);
    }
}

/// Unpins every file now, for a program that needs the memory. Returns whether any was pinned.
pub fn unpin_all() -> bool {
    if fork::is_child() || PINNED.load(SeqCst) == 0 {
        return false;
    }
    let _relaxed = RelaxedCapture::enter();
    Sources::lock().suspend(NotInPlace::LowMemory, Some(PAUSE));
    let mut backoff = Backoff::default();
    // Another thread may be unpinning too, or finishing an upload.
    while PINNED.load(SeqCst) > 0 && backoff.idle_time() < Duration::from_millis(100) {
        backoff.pause_unless(unpin_one_chunk(true));
    }
    true
}

pub(super) fn wait_for_release(limit: Duration) {
    let mut backoff = Backoff::default();
    while UNPINNING.try_read().is_err() && backoff.idle_time() < limit {
        backoff.pause_unless(false);
    }
}

/// Returns whether it did. Unless it `is_urgent`, it does so only while the GPU is idle.
pub(super) fn unpin_one_chunk(is_urgent: bool) -> bool {
    let Ok(_unpinning) = UNPINNING.try_write() else { return false };
    let mut sources = Sources::lock();
    let mut contexts = Vec::from_iter(sources.files().map(|pinned| pinned.context));
    contexts.dedup();
    let is_unused = |pinned: &PinnedFile| {
        Arc::strong_count(&pinned.file) == 1 && (is_urgent || !pinned.lease.is_held())
    };
    let Some(index) = sources.retired.iter().position(is_unused).filter(|_| !monitor::is_exiting())
    else {
        return false;
    };
    let mut pinned = sources.retired.swap_remove(index);
    drop(sources);
    let is_safe = is_urgent || (CAPTURES.load(SeqCst) == 0 && contexts.into_iter().all(is_idle));
    let has_unpinned =
        is_safe && pinned.context.enter().and_then(|_current| pinned.unpin_one()).is_ok();
    if pinned.has_pins() {
        Sources::lock().retired.push(pinned);
    }
    has_unpinned
}

fn is_idle(context: Context) -> bool {
    let is_idle = || {
        let _current = context.enter()?;
        // SAFETY: no context can end while a chunk is being unpinned.
        let event = unsafe { Event::new(false) }?;
        event.record_all(context)?;
        // Even on an idle GPU, the event takes some microseconds to complete.
        Ok::<_, busway_cuda::Error>(
            crate::staging::wait_for(&event, Some(Duration::from_micros(100)), false).is_ok(),
        )
    };
    is_idle() == Ok(true)
}
