//! A lock-free queue with one producer at a time and many consumers.
//!
//! Each item has a ticket, and tickets only ever grow. A consumer reads an item only after winning
//! its ticket, so one that was asleep for a whole job cannot act on stale addresses.
//!
//! `tests/queue_model.rs` compiles this file over loom's atomics and checks every interleaving.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::atomic::Ordering::*,
};

use super::sync::{AtomicU64, UnsafeCell};

#[repr(align(128))]
struct Counter(AtomicU64);

#[repr(align(64))]
struct Slot<T> {
    item: UnsafeCell<T>,
    /// One more than the ticket of the last item finished here, with [`PANICKED`] if it did.
    finished: AtomicU64,
}

const PANICKED: u64 = 1 << 63;

/// `WINDOW` items can be unfinished at a time.
pub struct Queue<T, const WINDOW: u64> {
    pushed: Counter,
    claimed: Counter,
    slots: Box<[Slot<T>]>,
}

pub struct Finished<T> {
    pub item: T,
    pub has_panicked: bool,
}

// SAFETY: a slot's item is written only while its ticket is unpublished, and the producer guarantees
// that any thread may use it.
unsafe impl<T, const WINDOW: u64> Sync for Queue<T, WINDOW> {}
// SAFETY: as above.
unsafe impl<T, const WINDOW: u64> Send for Queue<T, WINDOW> {}

impl<T: Copy, const WINDOW: u64> Queue<T, WINDOW> {
    /// `filler` is never run.
    pub fn new(filler: T) -> Self {
        Self {
            pushed: Counter(AtomicU64::new(0)),
            claimed: Counter(AtomicU64::new(0)),
            slots: (0..WINDOW)
                .map(|_| Slot { item: UnsafeCell::new(filler), finished: AtomicU64::new(0) })
                .collect(),
        }
    }

    fn slot(&self, ticket: u64) -> &Slot<T> {
        &self.slots[(ticket % WINDOW) as usize]
    }

    pub fn next_ticket(&self) -> u64 {
        self.pushed.0.load(SeqCst)
    }

    pub fn unclaimed(&self) -> u64 {
        self.next_ticket().saturating_sub(self.claimed.0.load(Relaxed))
    }

    /// # Safety
    /// Only the producer may call this, with the next ticket, once the ticket `WINDOW` earlier has
    /// finished. The item must stay usable from any thread until it has finished too.
    pub unsafe fn push(&self, ticket: u64, item: T) {
        // SAFETY: the slot's last reader has finished, and its next cannot claim it yet.
        self.slot(ticket).item.with_mut(|place| unsafe { place.write(item) });
        self.pushed.0.store(ticket + 1, SeqCst);
    }

    /// A ticket's item, once it has finished.
    ///
    /// # Safety
    /// Only the producer may call this.
    pub unsafe fn finished(&self, ticket: u64) -> Option<Finished<T>> {
        let slot = self.slot(ticket);
        let state = slot.finished.load(Acquire);
        (state & !PANICKED == ticket + 1).then(|| Finished {
            // SAFETY: only the producer writes items.
            item: slot.item.with(|place| unsafe { place.read() }),
            has_panicked: state & PANICKED != 0,
        })
    }

    /// Runs the oldest unclaimed item, and says whether there was one. An item whose run panics
    /// finishes too, or the producer would wait for ever.
    pub fn run_one(&self, run: impl FnOnce(T)) -> bool {
        let claim = |ticket| (ticket < self.pushed.0.load(Acquire)).then_some(ticket + 1);
        let Ok(ticket) = self.claimed.0.fetch_update(Relaxed, Relaxed, claim) else { return false };
        let slot = self.slot(ticket);
        // SAFETY: the ticket is published and ours, so the producer leaves the slot alone.
        let item = slot.item.with(|place| unsafe { place.read() });
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| run(item))).map_or(PANICKED, |()| 0);
        slot.finished.store((ticket + 1) | outcome, Release);
        true
    }
}
