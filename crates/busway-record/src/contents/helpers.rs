//! Threads that share the hashing of a buffer: one alone is no faster than the copy itself.

use std::{
    hint,
    sync::{
        Arc, Condvar, Mutex, Once, PoisonError,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*},
    },
    thread,
    time::{Duration, Instant},
};

use busway_host::hook_guard;

/// More only queue for the memory controller.
const MOST_THREADS: usize = 16;
/// Fewer pieces are done before another thread has woken.
const WORTH_WAKING: usize = 4;
/// Just over the gap between two copies that are too short to wake a helper for.
const AWAKE: Duration = Duration::from_micros(500);
const SPINS: u32 = 2000;

/// Given its index and a buffer of the thread's own.
type Piece = dyn Fn(usize, &mut Vec<u8>) -> Option<u64> + Send + Sync;

struct Job {
    piece: Box<Piece>,
    count: usize,
    /// The helpers that were awake for it.
    watchers: usize,
    claimed: AtomicUsize,
    done: AtomicUsize,
    sum: AtomicU64,
    has_failed: AtomicBool,
}

/// A newer job takes an older one's place, whose own thread then finishes it.
static LATEST: Mutex<Option<Arc<Job>>> = Mutex::new(None);
static POSTED: Condvar = Condvar::new();
static POSTS: AtomicUsize = AtomicUsize::new(0);
/// Helpers that are idle, and look out for the next post.
static WATCHING: AtomicUsize = AtomicUsize::new(0);

pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        for _ in 1..busway_host::fair_share().min(MOST_THREADS) {
            // A thread that cannot start leaves its share to the others.
            let _ = thread::Builder::new().name("busway-hash".to_owned()).spawn(help);
        }
    });
}

fn help() {
    let (mut spare, mut awake_until) = (Vec::new(), Instant::now());
    loop {
        let posts = POSTS.load(Acquire);
        let latest = LATEST.lock().unwrap_or_else(PoisonError::into_inner);
        let is_idle = |job: &mut Option<Arc<Job>>| {
            job.as_ref().is_none_or(|job| job.left() == 0) && Instant::now() >= awake_until
        };
        let job =
            POSTED.wait_while(latest, is_idle).unwrap_or_else(PoisonError::into_inner).clone();
        if job.is_some_and(|job| job.work(&mut spare)) {
            awake_until = Instant::now() + AWAKE;
        }
        WATCHING.fetch_add(1, Relaxed);
        while POSTS.load(Acquire) == posts && Instant::now() < awake_until {
            thread::yield_now();
        }
        WATCHING.fetch_sub(1, Relaxed);
    }
}

/// The wrapping sum of `count` pieces, or `None` if one gave that. None is running when it returns.
pub fn sum(
    count: usize,
    piece: impl Fn(usize, &mut Vec<u8>) -> Option<u64> + Send + Sync + 'static,
) -> Option<u64> {
    let (claimed, done, sum, has_failed) = Default::default();
    let (piece, watchers) = (Box::new(piece), WATCHING.load(Relaxed));
    let job = Arc::new(Job { piece, count, watchers, claimed, done, sum, has_failed });
    if count >= WORTH_WAKING {
        *LATEST.lock().unwrap_or_else(PoisonError::into_inner) = Some(job.clone());
        POSTS.fetch_add(1, Release);
    }
    job.work(&mut Vec::new());
    for spins in 0.. {
        match spins {
            _ if job.done.load(Acquire) == count => break,
            ..SPINS => hint::spin_loop(),
            _ => thread::yield_now(),
        }
    }
    (!job.has_failed.load(Relaxed)).then(|| job.sum.load(Relaxed))
}

impl Job {
    fn left(&self) -> usize {
        self.count.saturating_sub(self.claimed.load(Relaxed))
    }

    /// Says whether it did any.
    fn work(&self, spare: &mut Vec<u8>) -> bool {
        // Waking is a system call, so each thread makes only two.
        if self.left() >= WORTH_WAKING + 2 * self.watchers {
            POSTED.notify_one();
            POSTED.notify_one();
        }
        let mut has_worked = false;
        while let index = self.claimed.fetch_add(1, Relaxed)
            && index < self.count
        {
            // A piece that panics must count as done too, or its job's thread would wait for ever.
            let piece = || hook_guard(|| (self.piece)(index, spare)).flatten();
            match (!self.has_failed.load(Relaxed)).then(piece).flatten() {
                Some(value) => _ = self.sum.fetch_add(value, Relaxed),
                None => self.has_failed.store(true, Relaxed),
            }
            self.done.fetch_add(1, Release);
            has_worked = true;
        }
        has_worked
    }
}
