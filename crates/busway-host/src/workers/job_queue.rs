//! One job's use of the pool: a range of bytes, released to the workers piece by piece.

use std::sync::atomic::Ordering::*;

use super::{
    backoff::Backoff,
    pool::{QUEUES, Queue, WINDOW, Workers},
    task::Task,
};

/// Holds a queue. Dropping it waits for every task that was released.
pub struct JobQueue<'w> {
    workers: &'w Workers,
    index: usize,
    next_ticket: u64,
    oldest_unfinished: u64,
    released: usize,
    finished: usize,
    has_panicked: bool,
}

impl<'w> JobQueue<'w> {
    /// `None` while every queue is taken.
    pub fn acquire(workers: &'w Workers) -> Option<Self> {
        let first_free = |taken: u32| taken.trailing_ones() as usize;
        let take = |taken| (first_free(taken) < QUEUES).then(|| taken | 1 << first_free(taken));
        let index = first_free(workers.taken.fetch_update(SeqCst, SeqCst, take).ok()?);
        let ticket = workers.queues[index].next_ticket();
        Some(Self {
            workers,
            index,
            next_ticket: ticket,
            oldest_unfinished: ticket,
            released: 0,
            finished: 0,
            has_panicked: false,
        })
    }

    pub fn threads(&self) -> usize {
        self.workers.threads()
    }

    fn queue(&self) -> &'w Queue {
        &self.workers.queues[self.index]
    }

    /// Queues the job's next pieces that end by `limit`, as far as there is room. `task_at` gives
    /// the piece that starts at an offset. Says whether it queued any.
    ///
    /// # Safety
    /// Each task must be safe to run until [`finished`](Self::finished) passes it or this is dropped.
    pub unsafe fn release(&mut self, limit: usize, task_at: impl Fn(usize) -> Task) -> bool {
        let first_ticket = self.next_ticket;
        while self.released < limit && self.next_ticket - self.oldest_unfinished < WINDOW {
            let task = task_at(self.released);
            if self.released + task.len() > limit {
                break;
            }
            // SAFETY: we are this queue's producer, and the slot is free.
            unsafe { self.queue().push(self.next_ticket, task) };
            self.next_ticket += 1;
            self.released += task.len();
        }
        let released_any = self.next_ticket > first_ticket;
        if released_any {
            self.workers.wake(self.queue().unclaimed() as usize / 2);
        }
        released_any
    }

    /// How many bytes from the job's start are done.
    ///
    /// # Panics
    /// If a task has panicked on any thread, since its bytes were not copied.
    pub fn finished(&mut self) -> usize {
        let finished = self.collect();
        assert!(!self.has_panicked, "a part of the copy panicked");
        finished
    }

    fn collect(&mut self) -> usize {
        // SAFETY: we are this queue's producer.
        while let Some(done) = unsafe { self.queue().finished(self.oldest_unfinished) } {
            self.oldest_unfinished += 1;
            self.finished += done.item.len();
            self.has_panicked |= done.has_panicked;
        }
        self.finished
    }

    /// Runs a task on this thread, and says whether there was one.
    pub fn help(&self) -> bool {
        self.queue().run_task()
    }

    /// Runs a whole job of `len` bytes.
    ///
    /// # Safety
    /// Each task must be safe to run until this returns.
    pub unsafe fn complete(mut self, len: usize, task_at: impl Fn(usize) -> Task) {
        let mut backoff = Backoff::default();
        while self.finished() < len {
            // SAFETY: passed on from the caller.
            unsafe { self.release(len, &task_at) };
            backoff.pause_unless(self.help());
        }
    }
}

impl Drop for JobQueue<'_> {
    fn drop(&mut self) {
        let mut backoff = Backoff::default();
        while self.collect() < self.released {
            backoff.pause_unless(self.help());
        }
        self.workers.taken.fetch_and(!(1 << self.index), SeqCst);
    }
}
