//! `memcpy`, `memset` and loops across the pool. All of it is safe in a signal handler.

use std::{
    hint,
    ops::Range,
    ptr,
    time::{Duration, Instant},
};

use super::{
    job_queue::JobQueue,
    pool::Workers,
    task::{Job, Task},
};
use crate::{
    KIB,
    pages::{self, HUGE_PAGE},
    stores::Stores,
};

/// A thread pool that runs a loop's iterations.
pub trait ParallelFor {
    /// Calls `body` once with each index below `count`, and returns when all calls have.
    fn for_each(&self, count: usize, body: &(dyn Fn(usize) + Sync));

    /// Runs a job on each `piece` of the `len` bytes at `to`.
    ///
    /// # Safety
    /// The job must be safe to run on each piece of that range.
    unsafe fn run_pieces(
        &self,
        job: &dyn Job,
        to: *mut u8,
        len: usize,
        piece: usize,
        stores: Stores,
    ) {
        let to = to as usize;
        self.for_each(len.div_ceil(piece), &|index| {
            let offset = index * piece;
            // SAFETY: passed on from the caller.
            unsafe { job.run(offset, (to + offset) as *mut u8, piece.min(len - offset), stores) }
        });
    }
}

impl ParallelFor for Workers {
    fn for_each(&self, count: usize, body: &(dyn Fn(usize) + Sync)) {
        struct Loop<'b>(&'b (dyn Fn(usize) + Sync));
        impl Job for Loop<'_> {
            unsafe fn run(&self, index: usize, _: *mut u8, _: usize, _: Stores) {
                self.0(index);
            }
        }
        /// A worker that is spinning claims a task within this time.
        const CLAIM_TIME: Duration = Duration::from_micros(1);
        let job = Loop(body);
        let task_at = |index| Task::of(&job, index, ptr::null_mut(), 1, Stores::Cached);
        let Some(mut jobs) = JobQueue::acquire(self) else { return (0..count).for_each(body) };
        // Releasing several tasks at once wakes sleeping workers with a system call, even if enough
        // others are spinning. So tasks are released singly for as long as each is claimed at once.
        'singly: for released in 1..count.min(self.threads()) {
            // SAFETY: the job outlives the queue, and uses no staged bytes.
            unsafe { jobs.release(released, task_at) };
            let started = Instant::now();
            while self.queues.iter().any(|queue| queue.unclaimed() > 0) {
                if started.elapsed() > CLAIM_TIME {
                    break 'singly;
                }
                hint::spin_loop();
            }
        }
        // SAFETY: as above.
        unsafe { jobs.complete(count, task_at) };
    }
}

impl Workers {
    /// Copies with every thread. Returns false, having done nothing, if the pool is too busy or one
    /// thread would be as fast.
    ///
    /// # Safety
    /// As for `ptr::copy_nonoverlapping`.
    pub unsafe fn try_copy(&self, to: *mut u8, from: *const u8, len: usize) -> bool {
        let range = to as usize..to as usize + len;
        let is_fresh = pages::is_fresh(range.clone());
        if self.threads() == 1 && !is_fresh {
            return false;
        }
        let Some(jobs) = JobQueue::acquire(self) else { return false };
        let (piece, stores) = if is_fresh {
            // SAFETY: the caller guarantees the destination.
            if let Some(mapping) = unsafe { pages::malloc_mapping(range.clone()) } {
                pages::advise_huge(mapping);
            }
            // The thread that faults a huge page has its zeros in cache, ready to be overwritten.
            (HUGE_PAGE, Stores::Cached)
        } else {
            let even_share = (len / (8 * self.threads())).next_power_of_two();
            (even_share.clamp(64 * KIB, 512 * KIB), Stores::Streaming)
        };
        let task_at = |offset| Task::Copy {
            to: to.wrapping_add(offset),
            from: from.wrapping_add(offset),
            len: aligned_piece(&range, offset, piece),
            stores,
        };
        // SAFETY: the pieces tile the caller's ranges.
        unsafe { jobs.complete(len, task_at) };
        true
    }

    /// Fills a whole `malloc` allocation that was never touched, on huge pages and with every
    /// thread. Returns false, having done nothing, for any other range.
    ///
    /// # Safety
    /// As for `ptr::write_bytes`.
    pub unsafe fn try_fill_fresh(&self, to: *mut u8, byte: u8, len: usize) -> bool {
        let range = to as usize..to as usize + len;
        // SAFETY: the caller guarantees the destination.
        let Some(mapping) = (unsafe { pages::malloc_mapping(range.clone()) }) else { return false };
        if !pages::is_fresh(range.clone()) {
            return false;
        }
        let Some(jobs) = JobQueue::acquire(self) else { return false };
        pages::advise_huge(mapping);
        let task_at = |offset| Task::Fill {
            to: to.wrapping_add(offset),
            len: aligned_piece(&range, offset, HUGE_PAGE),
            byte,
        };
        // SAFETY: the pieces tile the caller's range.
        unsafe { jobs.complete(len, task_at) };
        true
    }
}

impl Task {
    /// Faults in the part of `range` from `offset` to the end of its huge page, so that no two
    /// threads clear the same one.
    pub fn populate(range: &Range<usize>, offset: usize) -> Self {
        Self::Populate { start: range.start + offset, len: aligned_piece(range, offset, HUGE_PAGE) }
    }
}

/// The distance from `offset` to the next address that is a multiple of `piece`, or to the end.
fn aligned_piece(range: &Range<usize>, offset: usize, piece: usize) -> usize {
    let start = range.start + offset;
    (piece - start % piece).min(range.end - start)
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::{Cpus, MIB};

    /// It has more workers than cores and more callers than queues, so that threads are preempted anywhere.
    #[test]
    fn crowded_callers_each_get_their_own_bytes() {
        let workers = &*Box::leak(Box::new(Workers::new(12, None)));
        workers.start_threads(Cpus::at_start());
        let source = test_support::noise(1, 40 * MIB);
        let copies = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            (0..12)
                .filter(|_| {
                    let len = if random.u8(..8) == 0 {
                        random.usize(..39 * MIB)
                    } else {
                        random.usize(..3 * MIB)
                    };
                    let (from, mut to) =
                        (&source[random.usize(..MIB)..][..len], vec![random.u8(..2); len + 1]);
                    let last = to[len];
                    // SAFETY: both slices hold `len` bytes.
                    let was_copied =
                        unsafe { workers.try_copy(to.as_mut_ptr(), from.as_ptr(), len) };
                    assert!(to[len] == last && (!was_copied || to[..len] == *from));
                    was_copied
                })
                .count()
        };
        let copied: usize = thread::scope(|scope| {
            let callers: Vec<_> = (0..16).map(|seed| scope.spawn(move || copies(seed))).collect();
            callers.into_iter().map(|caller| caller.join().unwrap()).sum()
        });
        assert!(copied >= 12 * 12 / 2, "only {copied} copies found a queue");
    }

    #[test]
    fn a_panic_in_a_task_reaches_the_caller_and_the_pool_goes_on() {
        struct Failing;
        impl Job for Failing {
            unsafe fn run(&self, offset: usize, _: *mut u8, _: usize, _: Stores) {
                if offset.is_multiple_of(3) {
                    std::panic::resume_unwind(Box::new(()));
                }
            }
        }
        let workers = &*Box::leak(Box::new(Workers::new(4, None)));
        workers.start_threads(Cpus::at_start());
        let task_at = |offset| Task::of(&Failing, offset, std::ptr::null_mut(), 1, Stores::Cached);
        // Each attempt needs a queue that an earlier one gave back.
        for _ in 0..2 * super::super::pool::QUEUES {
            let jobs = JobQueue::acquire(workers).unwrap();
            // SAFETY: the job touches no memory.
            let attempt = std::panic::AssertUnwindSafe(|| unsafe { jobs.complete(1000, task_at) });
            assert!(std::panic::catch_unwind(attempt).is_err());
        }
        let (from, mut to) = (test_support::noise(2, 8 * MIB), vec![1; 8 * MIB]);
        // SAFETY: both vectors hold that many bytes.
        let was_copied = unsafe { workers.try_copy(to.as_mut_ptr(), from.as_ptr(), to.len()) };
        assert!(was_copied && to == from);
    }

    #[test]
    fn the_caller_finishes_alone_when_no_worker_comes() {
        let workers = Workers::new(8, None);
        let mut bytes = vec![0; 40 * MIB];
        // SAFETY: the range is all of `bytes`.
        let mut fill =
            |byte| unsafe { workers.try_fill_fresh(bytes.as_mut_ptr(), byte, bytes.len()) };
        assert!(fill(7));
        assert!(!fill(8), "the pages are no longer fresh");
        assert!(bytes.iter().all(|&byte| byte == 7));
    }
}
