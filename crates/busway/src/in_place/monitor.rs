//! The thread that ends leases, and that unpins files once they are unmapped or memory runs short.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicI32, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use busway_cuda::RelaxedCapture;
use busway_host::{
    Cpus, fork,
    workers::{Backoff, spawn_with_signals_blocked},
};

use super::{budget, release, sources::Sources};

/// A lease outlasts its last DMA by about this much. It is also the pause between unpinning two chunks.
const TICK: Duration = Duration::from_millis(1);

/// Ticking goes on for this long after a lease, so that the next need not wake the thread.
const TICKING_TIME: Duration = Duration::from_millis(20);

/// The bounds on the time between two checks of the files and of free memory.
const CHECK_INTERVALS: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(250)];

static THREAD: OnceLock<Option<Thread>> = OnceLock::new();
static THREAD_ID: AtomicI32 = AtomicI32::new(0);
static IS_TICKING: AtomicBool = AtomicBool::new(false);
static HAS_NEW_LEASE: AtomicBool = AtomicBool::new(false);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// Returns whether the thread is running.
pub fn start() -> bool {
    let spawn = || {
        // SAFETY: the handler takes no arguments, and this library is never unloaded.
        let is_registered = unsafe { libc::atexit(stop) } == 0;
        is_registered.then(|| spawn_with_signals_blocked("busway-files", Cpus::at_start(), run))?
    };
    let (is_running, mut backoff) = (THREAD.get_or_init(spawn).is_some(), Backoff::default());
    // A file that is opened without the thread's id takes longer to check.
    while is_running && THREAD_ID.load(SeqCst) == 0 && backoff.idle_time() < 5 * TICK {
        backoff.pause_unless(false);
    }
    is_running && !is_exiting()
}

/// It runs before the driver's own exit handlers, which were registered earlier.
extern "C" fn stop() {
    if !fork::is_child() {
        IS_EXITING.store(true, SeqCst);
        release::wait_for_release(Duration::from_secs(1));
        if let Some(mut sources) = Sources::lock_within(Duration::from_secs(1)) {
            sources.files().for_each(|pinned| pinned.file.end_lease());
        }
    }
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

/// The thread's id, while it can end a lease.
pub fn thread_id() -> Option<i32> {
    Some(THREAD_ID.load(SeqCst)).filter(|&id| id != 0 && !is_exiting())
}

pub fn wake() {
    THREAD.get().into_iter().flatten().for_each(Thread::unpark);
}

/// The caller must hold the lock on the sources.
pub fn expect_lease() {
    HAS_NEW_LEASE.store(true, SeqCst);
    if !IS_TICKING.swap(true, SeqCst) {
        wake();
    }
}

fn run() {
    // SAFETY: the call takes no arguments.
    THREAD_ID.store(unsafe { libc::syscall(libc::SYS_gettid) } as i32, SeqCst);
    let _relaxed = RelaxedCapture::enter();
    let (mut next_check, mut ticks_until) = (Instant::now(), Instant::now());
    loop {
        let mut sources = Sources::lock();
        if is_exiting() {
            return;
        }
        let now = Instant::now();
        sources.files().for_each(|pinned| pinned.lease.end_if_unused(&pinned.file));
        if HAS_NEW_LEASE.swap(false, SeqCst) || sources.files().any(|it| it.lease.is_held()) {
            ticks_until = now + TICKING_TIME;
        }
        IS_TICKING.store(now < ticks_until, SeqCst);
        let (has_files, has_retired) = (sources.files().count() > 0, !sources.retired.is_empty());
        drop(sources);

        if has_files && now >= next_check {
            check_files();
            let time_left = budget::time_to_pressure();
            let [shortest, longest] = CHECK_INTERVALS;
            // After a failure, the program needs time for the launches that its GPU is waiting for.
            let otherwise = || if release::unpin_all() { shortest } else { longest };
            let interval = time_left.unwrap_or_else(otherwise).clamp(shortest, longest);
            next_check = Instant::now() + interval;
        }
        let has_released = has_retired && release::unpin_if_idle();
        match () {
            () if has_released || now < ticks_until => thread::park_timeout(TICK),
            () if has_retired => thread::park_timeout(CHECK_INTERVALS[0]),
            () if has_files => thread::park_timeout(next_check.saturating_duration_since(now)),
            () => thread::park(),
        }
    }
}

/// Retires the files that have changed or are no longer mapped. Their pages would stay pinned for nothing.
fn check_files() {
    let in_use = |source: &super::sources::Source| {
        Some((source.pinned.as_ref()?.file.clone(), source.last_used))
    };
    let files = Vec::from_iter(Sources::lock().list.iter().filter_map(in_use));
    for (file, last_used) in files {
        if !file.is_unchanged() || !file.is_mapped_at(&(last_used..last_used)) {
            Sources::lock().invalidate(&file);
        }
    }
}
