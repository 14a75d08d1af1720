//! A lock-free queue of tasks with one producer and many consumers.
//!
//! Each task has a ticket, and tickets only ever grow. A worker reads a task only after winning its
//! ticket, so one that was asleep for a whole job cannot act on stale addresses.

use std::{
    cell::UnsafeCell,
    sync::atomic::{AtomicU64, Ordering::*},
};

use super::Task;

/// Tasks that can be unfinished at a time.
pub const WINDOW: u64 = 256;

#[repr(align(128))]
struct Counter(AtomicU64);

#[repr(align(64))]
struct Slot {
    task: UnsafeCell<Task>,
    /// One more than the ticket of the last task finished here.
    finished: AtomicU64,
}

pub struct Queue {
    pushed: Counter,
    claimed: Counter,
    slots: Box<[Slot]>,
}

// SAFETY: a slot's task is written only while its ticket is unpublished, and the producer vouches
// for the addresses in it.
unsafe impl Sync for Queue {}
// SAFETY: as above.
unsafe impl Send for Queue {}

impl Queue {
    pub fn new() -> Self {
        let empty = Task::Populate { start: 0, len: 0 };
        Self {
            pushed: Counter(AtomicU64::new(0)),
            claimed: Counter(AtomicU64::new(0)),
            slots: (0..WINDOW)
                .map(|_| Slot { task: UnsafeCell::new(empty), finished: AtomicU64::new(0) })
                .collect(),
        }
    }

    fn slot(&self, ticket: u64) -> &Slot {
        &self.slots[(ticket % WINDOW) as usize]
    }

    pub fn next_ticket(&self) -> u64 {
        self.pushed.0.load(SeqCst)
    }

    pub fn unclaimed(&self) -> u64 {
        self.next_ticket().saturating_sub(self.claimed.0.load(Relaxed))
    }

    /// # Safety
    /// Only the producer may call this, with the next ticket, once the ticket [`WINDOW`] earlier has
    /// finished. The task must stay safe to run until it has.
    pub unsafe fn push(&self, ticket: u64, task: Task) {
        // SAFETY: the slot's last reader has finished, and its next cannot claim it yet.
        unsafe { self.slot(ticket).task.get().write(task) };
        self.pushed.0.store(ticket + 1, SeqCst);
    }

    /// The length of a ticket's task, once it has finished.
    ///
    /// # Safety
    /// Only the producer may call this.
    pub unsafe fn finished_len(&self, ticket: u64) -> Option<usize> {
        let slot = self.slot(ticket);
        // SAFETY: only the producer writes tasks.
        (slot.finished.load(Acquire) == ticket + 1).then(|| unsafe { (*slot.task.get()).len() })
    }

    /// Runs the oldest unclaimed task, and says whether there was one.
    pub fn run_one(&self) -> bool {
        let claim = |ticket| (ticket < self.pushed.0.load(Acquire)).then_some(ticket + 1);
        let Ok(ticket) = self.claimed.0.fetch_update(Relaxed, Relaxed, claim) else { return false };
        let slot = self.slot(ticket);
        // SAFETY: the ticket is published and ours, so the producer leaves the slot alone and keeps
        // the task's memory valid until we mark it finished.
        unsafe { slot.task.get().read().run() };
        slot.finished.store(ticket + 1, Release);
        true
    }
}
