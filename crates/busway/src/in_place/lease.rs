//! Lets an upload return while its DMA is still reading the file.
//!
//! The driver has read a pageable source when its call returns, so the program may overwrite the file
//! at once. Waiting for each DMA keeps that rule, but idles the link for 5 µs a copy. A read lease keeps
//! it too: while the lease is held, the kernel makes every writer wait.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use busway_cuda::Event;
use busway_host::mapped_file::MappedFile;

use super::monitor;
use crate::plan::STALL;

/// How long a refused or broken lease is not asked for again.
const RETRY: Duration = Duration::from_millis(100);

/// A writer is held up for no longer than this by a DMA that is stuck.
const LONGEST_WAIT: Duration = STALL.saturating_mul(4);

#[derive(Default)]
pub struct Lease {
    is_held: bool,
    retry_at: Option<Instant>,
    writer_waiting_since: Option<Instant>,
    /// The DMAs that were running when their calls returned, each with its stream.
    running: Vec<(usize, Arc<Event>)>,
}

impl Lease {
    pub fn is_held(&self) -> bool {
        self.is_held
    }

    /// Whether the file cannot change until this lease ends. With `may_take`, it takes a new lease.
    pub fn protects(&mut self, file: &MappedFile, may_take: bool) -> bool {
        if self.is_held {
            return self.writer_waiting_since.is_none() && file.has_lease();
        }
        if may_take && self.retry_at.is_none_or(|time| time <= Instant::now()) {
            self.is_held = monitor::thread_id().is_some_and(|owner| file.take_lease(owner));
            match self.is_held {
                true => monitor::expect_lease(),
                false => self.retry_at = Some(Instant::now() + RETRY),
            }
        }
        self.is_held
    }

    /// Keeps the lease until this DMA is complete.
    pub fn hold_for(&mut self, stream: usize, dma: Arc<Event>) {
        self.running.push((stream, dma));
    }

    pub fn withdraw(&mut self, dma: &Arc<Event>) {
        self.running.retain(|running| !Arc::ptr_eq(&running.1, dma));
    }

    /// The last DMA on a stream that was running at the last [`collect`](Self::collect).
    pub fn last_dma(&self, stream: usize) -> Option<Arc<Event>> {
        self.running.iter().rfind(|dma| dma.0 == stream).map(|dma| dma.1.clone())
    }

    /// Takes out the DMAs that have ended.
    pub fn collect(&mut self) -> impl Iterator<Item = Event> {
        let has_ended = |dma: &mut (usize, Arc<Event>)| dma.1.is_complete() != Ok(false);
        self.running.extract_if(.., has_ended).filter_map(|dma| Arc::into_inner(dma.1))
    }

    /// Ends the lease if no DMA needs it.
    pub fn end_if_unused(&mut self, file: &MappedFile) {
        if !self.is_held {
            return;
        }
        self.collect().for_each(drop);
        if !file.has_lease() {
            self.writer_waiting_since.get_or_insert_with(Instant::now);
            self.retry_at = Some(Instant::now() + RETRY);
        }
        let is_overdue = |since: Instant| since.elapsed() > LONGEST_WAIT;
        if self.running.is_empty() || self.writer_waiting_since.is_some_and(is_overdue) {
            file.end_lease();
            (self.is_held, self.writer_waiting_since) = (false, None);
        }
    }

    /// For a context that has ended, and its events with it.
    pub fn forget_events(&mut self) {
        self.running.drain(..).for_each(std::mem::forget);
    }
}
