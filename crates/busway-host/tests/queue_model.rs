//! The workers' lock-free queue under loom, which tries its threads' interleavings and weak memory
//! orders, and reports any data race.

#[path = "../src/workers/queue.rs"]
mod queue;

mod sync {
    pub use loom::{cell::UnsafeCell, sync::atomic::AtomicU64};
}

use std::{ops::Range, panic};

use loom::{cell::Cell, sync::Arc, thread};
use queue::Queue;

/// Item `n` doubles buffer `n`, as a task fills its piece of a copy.
struct Pool<const WINDOW: u64> {
    queue: Queue<usize, WINDOW>,
    buffers: [Cell<usize>; 3],
    panics_at: Option<usize>,
}

impl<const WINDOW: u64> Pool<WINDOW> {
    fn new(panics_at: Option<usize>) -> Arc<Self> {
        Arc::new(Self { queue: Queue::new(usize::MAX), buffers: Default::default(), panics_at })
    }

    fn run_one(&self) -> bool {
        self.queue.run_one(|item| {
            if self.panics_at == Some(item) {
                panic::resume_unwind(Box::new(()));
            }
            self.buffers[item].set(2 * self.buffers[item].get());
        })
    }

    /// Pushes the items as room appears, helps, and checks that each has run exactly once.
    fn produce(&self, items: Range<usize>) {
        let first_ticket = self.queue.next_ticket();
        let ticket = |item: usize| first_ticket + (item - items.start) as u64;
        let (mut pushed, mut finished) = (items.start, items.start);
        while finished < items.end {
            if pushed < items.end && ticket(pushed) - ticket(finished) < WINDOW {
                self.buffers[pushed].set(pushed + 1);
                // SAFETY: this thread is the producer, and the slot is free.
                unsafe { self.queue.push(ticket(pushed), pushed) };
                pushed += 1;
                continue;
            }
            // SAFETY: this thread is the producer.
            match unsafe { self.queue.finished(ticket(finished)) } {
                Some(done) => {
                    let has_panicked = self.panics_at == Some(finished);
                    assert_eq!((done.item, done.has_panicked), (finished, has_panicked));
                    let expected = if has_panicked { 1 } else { 2 } * (finished + 1);
                    assert_eq!(self.buffers[finished].replace(0), expected);
                    finished += 1;
                }
                None if self.run_one() => {}
                None => thread::yield_now(),
            }
        }
        assert_eq!(self.queue.next_ticket(), ticket(items.end));
    }
}

/// Runs `produce` beside a worker for each entry of `attempts`, which tries that often to run an item.
fn check<const WINDOW: u64>(
    attempts: &'static [usize],
    panics_at: Option<usize>,
    produce: fn(&Arc<Pool<WINDOW>>),
) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let pool = Pool::new(panics_at);
        let start = |&attempts: &usize| {
            let pool = pool.clone();
            thread::spawn(move || (0..attempts).for_each(|_| _ = pool.run_one()))
        };
        let workers: Vec<_> = attempts.iter().map(start).collect();
        produce(&pool);
        workers.into_iter().for_each(|worker| worker.join().unwrap());
        assert_eq!(pool.queue.unclaimed(), 0);
    });
}

#[test]
fn two_workers_and_the_producer_run_each_item_once() {
    check::<2>(&[1, 1], None, |pool| pool.produce(0..2));
}

#[test]
fn a_slot_is_refilled_only_after_its_reader_has_finished() {
    check::<1>(&[2], None, |pool| pool.produce(0..3));
    check::<2>(&[2], None, |pool| pool.produce(0..3));
}

#[test]
fn a_worker_that_outlasts_one_producer_serves_the_next() {
    check::<1>(&[2], None, |pool| {
        pool.produce(0..1);
        let pool = pool.clone();
        thread::spawn(move || pool.produce(1..3)).join().unwrap();
    });
}

#[test]
fn an_item_that_panics_finishes_and_its_slot_is_used_again() {
    check::<1>(&[2], Some(0), |pool| pool.produce(0..2));
}
