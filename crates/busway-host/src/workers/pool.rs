//! The pool itself: its queues, and how idle workers sleep and wake.

use std::{
    hint,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU32, AtomicUsize, Ordering::*},
    },
    time::{Duration, Instant},
};

use rustix::thread::{futex, sched_getcpu};

use super::{queue, standby::Standby, task::Task, threads};
use crate::{Cpus, NumaLocality, NumaNode, fair_share, fork};

/// One queue for each job that can run at a time; a download into fresh pages takes two.
pub const QUEUES: usize = 12;

/// Tasks that can be unfinished in a queue at a time.
pub const WINDOW: u64 = 256;

pub type Queue = queue::Queue<Task, WINDOW>;

/// How long an idle worker spins before it sleeps. It never yields: beside a spinning thread, as
/// OpenMP's are after each parallel loop, that costs a whole time slice, which no wake-up shortens.
const SPIN: Duration = Duration::from_micros(5);

static LARGEST_POOL: AtomicUsize = AtomicUsize::new(0);

/// A pool of copying threads near one NUMA node, which lives as long as the process.
///
/// Handing it work takes no lock and allocates nothing. The calling thread joins in, and finishes
/// alone if no worker comes, as after a `fork`.
pub struct Workers {
    pub(super) queues: Box<[Queue]>,
    /// A bit for each queue that a [`JobQueue`](super::JobQueue) holds.
    pub(super) taken: AtomicU32,
    /// The futex that idle workers sleep on.
    wake_ups: AtomicU32,
    sleepers: AtomicU32,
    standby: Standby,
    /// The core of the thread that last woke workers.
    callers_core: AtomicUsize,
    threads: usize,
    spin: Duration,
    node: Option<NumaNode>,
}

impl Queue {
    /// Runs the oldest unclaimed task, and says whether there was one.
    pub(super) fn run_task(&self) -> bool {
        // SAFETY: the producer keeps a task's memory valid until it has finished.
        self.run_one(|task| unsafe { task.run() })
    }
}

impl Workers {
    /// The pool near a GPU, started on first use.
    pub fn near(device: impl NumaLocality) -> &'static Self {
        static POOLS: Mutex<Vec<&'static Workers>> = Mutex::new(Vec::new());
        let node = NumaNode::near(device);
        fork::watch();
        let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pool) = pools.iter().find(|pool| pool.node == node) {
            return pool;
        }
        let (cpus, threads) =
            threads::placement(Cpus::at_start(), node.map(|node| node.cpus), fair_share());
        let pool = &*Box::leak(Box::new(Self::new(threads, node)));
        pools.push(pool);
        LARGEST_POOL.fetch_max(threads, Relaxed);
        // Starting a thread can need the loader's lock, whose holder may be waiting for ours.
        drop(pools);
        pool.start_threads(cpus);
        pool
    }

    /// How many threads share a copy, the caller included.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The threads of the largest pool, once one has started.
    pub fn largest_pool() -> Option<usize> {
        Some(LARGEST_POOL.load(Relaxed)).filter(|&threads| threads > 0)
    }

    pub fn node(&self) -> Option<&NumaNode> {
        self.node.as_ref()
    }

    /// A separate pool on this process's share of the cores. Its idle workers spin for `spin`, which
    /// suits jobs that are too short to wake them for, and that follow each other closely.
    pub fn spinning_for(spin: Duration) -> &'static Self {
        fork::watch();
        let (cpus, threads) = threads::placement(Cpus::at_start(), None, fair_share());
        let pool = &*Box::leak(Box::new(Self { spin, ..Self::new(threads, None) }));
        pool.start_threads(cpus);
        pool
    }

    pub(super) fn start_threads(&'static self, cpus: Cpus) {
        threads::spawn(self.threads - 1, cpus, move || self.work_forever(cpus));
    }

    pub(super) fn new(threads: usize, node: Option<NumaNode>) -> Self {
        Self {
            spin: SPIN,
            queues: (0..QUEUES).map(|_| Queue::new(Task::Populate { start: 0, len: 0 })).collect(),
            taken: AtomicU32::new(0),
            wake_ups: AtomicU32::new(0),
            sleepers: AtomicU32::new(0),
            standby: Standby::new(),
            callers_core: AtomicUsize::new(usize::MAX),
            threads,
            node,
        }
    }

    /// Has `count` workers spin until `time` from now, for jobs that end before a sleeping one could wake.
    pub fn keep_awake(&self, count: usize, time: Duration) {
        self.standby.request(count, time);
        self.wake(count);
    }

    /// Wakes sleeping workers, so that `count` are ready beside any that are already at work.
    pub fn wake(&self, count: usize) {
        let count = count.saturating_sub(self.standby.workers());
        if count > 0 && self.sleepers.load(SeqCst) > 0 {
            self.callers_core.store(sched_getcpu(), Relaxed);
            self.wake_ups.fetch_add(1, SeqCst);
            let _ =
                futex::wake(&self.wake_ups, futex::Flags::PRIVATE, count.min(self.threads) as u32);
        }
    }

    fn taken_queues(&self) -> impl Iterator<Item = &Queue> {
        let taken = self.taken.load(SeqCst);
        self.queues
            .iter()
            .enumerate()
            .filter(move |(index, _)| taken >> index & 1 == 1)
            .map(|pair| pair.1)
    }

    /// With no idle core, the scheduler wakes a worker on the caller's, where it can only slow the copy.
    fn leave_callers_core(&self, cpus: &Cpus) {
        let taken = self.callers_core.load(Relaxed);
        if sched_getcpu() == taken {
            cpus.iter().filter(|&cpu| cpu != taken).collect::<Cpus>().confine_this_thread();
        }
    }

    fn work_forever(&self, cpus: Cpus) -> ! {
        loop {
            self.leave_callers_core(&cpus);
            self.standby.serve(|| self.taken_queues().any(Queue::run_task));
            let mut idle_since = Instant::now();
            while idle_since.elapsed() < self.spin {
                if self.taken_queues().any(Queue::run_task) {
                    idle_since = Instant::now();
                } else if self.spin > SPIN {
                    // A long spin must leave the core to the program.
                    std::thread::yield_now();
                } else {
                    hint::spin_loop();
                }
            }
            let wake_ups = self.wake_ups.load(SeqCst);
            self.sleepers.fetch_add(1, SeqCst);
            if self.taken_queues().all(|queue| queue.unclaimed() == 0) {
                let _ = futex::wait(&self.wake_ups, futex::Flags::PRIVATE, wake_ups, None);
            }
            self.sleepers.fetch_sub(1, SeqCst);
        }
    }
}
