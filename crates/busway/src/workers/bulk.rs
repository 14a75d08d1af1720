//! `memcpy` and `memset` across the pool. All of it is safe in a signal handler.

use std::ops::Range;

use super::{Crew, Task, Workers};
use crate::{
    KIB,
    pages::{self, HUGE_PAGE},
    stores::Stores,
};

impl Workers {
    /// Runs a whole job of `len` bytes, alone if the pool is too busy.
    ///
    /// # Safety
    /// Each task must be safe to run until this returns.
    pub(crate) unsafe fn complete(&self, len: usize, task_at: impl Fn(usize) -> Task) {
        if let Some(crew) = Crew::hire(self) {
            // SAFETY: passed on from the caller.
            return unsafe { crew.complete(len, task_at) };
        }
        let mut done = 0;
        while done < len {
            let task = task_at(done);
            done += task.len();
            // SAFETY: passed on from the caller.
            unsafe { task.run() };
        }
    }

    /// Copies with every thread. Returns false, having done nothing, if the pool is too busy or one
    /// thread would be as fast.
    ///
    /// # Safety
    /// As for `ptr::copy_nonoverlapping`.
    pub unsafe fn try_copy(&self, to: *mut u8, from: *const u8, len: usize) -> bool {
        let range = to as usize..to as usize + len;
        let is_fresh = pages::is_fresh(range.clone());
        if self.threads == 1 && !is_fresh {
            return false;
        }
        let Some(crew) = Crew::hire(self) else { return false };
        let (piece, stores) = if is_fresh {
            // SAFETY: the caller vouches for the destination.
            if let Some(mapping) = unsafe { pages::malloc_mapping(range.clone()) } {
                pages::advise_huge(mapping);
            }
            // The thread that faults a huge page has its zeros in cache, ready to be overwritten.
            (HUGE_PAGE, Stores::Cached)
        } else {
            let even_share = (len / (8 * self.threads)).next_power_of_two();
            (even_share.clamp(64 * KIB, 512 * KIB), Stores::Streaming)
        };
        let task_at = |offset| Task::Copy {
            to: to.wrapping_add(offset),
            from: from.wrapping_add(offset),
            len: aligned_piece(&range, offset, piece),
            stores,
        };
        // SAFETY: the pieces tile the caller's ranges.
        unsafe { crew.complete(len, task_at) };
        true
    }

    /// Fills a whole `malloc` allocation that was never touched, on huge pages and with every
    /// thread. Returns false, having done nothing, for any other range.
    ///
    /// # Safety
    /// As for `ptr::write_bytes`.
    pub unsafe fn try_fill_fresh(&self, to: *mut u8, byte: u8, len: usize) -> bool {
        let range = to as usize..to as usize + len;
        // SAFETY: the caller vouches for the destination.
        let Some(mapping) = (unsafe { pages::malloc_mapping(range.clone()) }) else { return false };
        if !pages::is_fresh(range.clone()) {
            return false;
        }
        let Some(crew) = Crew::hire(self) else { return false };
        pages::advise_huge(mapping);
        let task_at = |offset| Task::Fill {
            to: to.wrapping_add(offset),
            len: aligned_piece(&range, offset, HUGE_PAGE),
            byte,
        };
        // SAFETY: the pieces tile the caller's range.
        unsafe { crew.complete(len, task_at) };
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

    use super::{super::threads, *};
    use crate::{MIB, host::Cpus};

    /// More workers than cores and more callers than queues, so that threads are preempted anywhere.
    #[test]
    fn crowded_callers_each_get_their_own_bytes() {
        let workers = &*Box::leak(Box::new(Workers::new(12, None)));
        threads::spawn(workers, Cpus::at_start());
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
        impl super::super::Job for Failing {
            unsafe fn run(&self, offset: usize, _: *mut u8, _: usize, _: Stores) {
                if offset % 3 == 0 {
                    std::panic::resume_unwind(Box::new(()));
                }
            }
        }
        let workers = &*Box::leak(Box::new(Workers::new(4, None)));
        threads::spawn(workers, Cpus::at_start());
        let task_at = |offset| Task::of(&Failing, offset, std::ptr::null_mut(), 1, Stores::Cached);
        // Each attempt needs a queue that an earlier one gave back.
        for _ in 0..2 * super::super::QUEUES {
            let crew = Crew::hire(workers).unwrap();
            // SAFETY: the job touches no memory.
            let attempt = std::panic::AssertUnwindSafe(|| unsafe { crew.complete(1000, task_at) });
            assert!(std::panic::catch_unwind(attempt).is_err());
        }
        let (from, mut to) = (test_support::noise(2, 8 * MIB), vec![1; 8 * MIB]);
        // SAFETY: both vectors hold that many bytes.
        assert!(
            unsafe { workers.try_copy(to.as_mut_ptr(), from.as_ptr(), to.len()) } && to == from
        );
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
