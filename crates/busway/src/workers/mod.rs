//! The threads that copy host memory. They never call CUDA.

mod bulk;
mod crew;
mod queue;
mod sync;
mod task;
mod threads;

use std::{
    hint,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU32, AtomicUsize, Ordering::*},
    },
    time::{Duration, Instant},
};

use busway_cuda::Device;
use rustix::thread::futex;

use crate::host::{self, Cpus, NumaNode};
pub(crate) use crew::{Backoff, Crew};
pub(crate) use task::{Job, Task};

/// One queue for each job that can run at a time; a download into fresh pages takes two.
const QUEUES: usize = 12;

/// Tasks that can be unfinished in a queue at a time.
const WINDOW: u64 = 256;

type Queue = queue::Queue<Task, WINDOW>;

/// How long an idle worker spins before it sleeps. It never yields: beside a spinning thread, as
/// OpenMP's are after each parallel loop, that costs a whole time slice, which no wake-up shortens.
const AWAKE: Duration = Duration::from_micros(5);

static MOST_THREADS: AtomicUsize = AtomicUsize::new(0);

/// A pool of copying threads near one NUMA node, which lives as long as the process.
///
/// Handing it work takes no lock and allocates nothing. The calling thread joins in, and finishes
/// alone if no worker comes, as after a `fork`.
pub struct Workers {
    queues: Box<[Queue]>,
    /// A bit for each queue that a [`Crew`] holds.
    taken: AtomicU32,
    /// The futex that idle workers sleep on.
    bell: AtomicU32,
    sleepers: AtomicU32,
    threads: usize,
    node: Option<NumaNode>,
}

impl Queue {
    /// Runs the oldest unclaimed task, and says whether there was one.
    fn run_task(&self) -> bool {
        // SAFETY: the producer keeps a task's memory valid until it has finished.
        self.run_one(|task| unsafe { task.run() })
    }
}

impl Workers {
    /// The pool near a GPU, started on first use.
    pub fn near(device: Device) -> &'static Self {
        static POOLS: Mutex<Vec<&'static Workers>> = Mutex::new(Vec::new());
        let node = NumaNode::near(device);
        let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pool) = pools.iter().find(|pool| pool.node == node) {
            return pool;
        }
        let (cpus, threads) =
            threads::placement(Cpus::at_start(), node.map(|node| node.cpus), host::fair_share());
        let pool = &*Box::leak(Box::new(Self::new(threads, node)));
        pools.push(pool);
        MOST_THREADS.fetch_max(threads, Relaxed);
        // Starting a thread can need the loader's lock, whose holder may be waiting for ours.
        drop(pools);
        threads::spawn(pool, cpus);
        pool
    }

    /// How many threads share a copy, the caller included.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The threads of the largest pool, once one has started.
    pub(crate) fn most_threads() -> Option<usize> {
        Some(MOST_THREADS.load(Relaxed)).filter(|&threads| threads > 0)
    }

    pub(crate) fn node(&self) -> Option<&NumaNode> {
        self.node.as_ref()
    }

    fn new(threads: usize, node: Option<NumaNode>) -> Self {
        Self {
            queues: (0..QUEUES).map(|_| Queue::new(Task::Populate { start: 0, len: 0 })).collect(),
            taken: AtomicU32::new(0),
            bell: AtomicU32::new(0),
            sleepers: AtomicU32::new(0),
            threads,
            node,
        }
    }

    /// Wakes up to `count` sleeping workers.
    pub(crate) fn wake(&self, count: usize) {
        if count > 0 && self.sleepers.load(SeqCst) > 0 {
            self.bell.fetch_add(1, SeqCst);
            let _ = futex::wake(&self.bell, futex::Flags::PRIVATE, count.min(self.threads) as u32);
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

    fn work_forever(&self) -> ! {
        loop {
            let mut idle_since = Instant::now();
            while idle_since.elapsed() < AWAKE {
                if self.taken_queues().any(Queue::run_task) {
                    idle_since = Instant::now();
                } else {
                    hint::spin_loop();
                }
            }
            let bell = self.bell.load(SeqCst);
            self.sleepers.fetch_add(1, SeqCst);
            if self.taken_queues().all(|queue| queue.unclaimed() == 0) {
                let _ = futex::wait(&self.bell, futex::Flags::PRIVATE, bell, None);
            }
            self.sleepers.fetch_sub(1, SeqCst);
        }
    }
}
