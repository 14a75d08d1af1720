//! Buffers records from every thread until the next flush, in bounded memory.

use std::{
    cell::Cell,
    mem,
    sync::{
        Mutex, MutexGuard, TryLockError,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*},
    },
    thread,
    time::{Duration, Instant},
};

use busway_data::recording::{Chunk, Id, Location, Record};
use busway_host::fork;
use foldhash::{HashMap, HashSet};

use crate::{clock::now, stack_cache::StackCache};

/// Each chunk holds 1 MiB. More than this accumulate only if the disk has stalled.
const MAX_FULL_CHUNKS: usize = 32;
/// Past this size the caches of names and stacks are cleared, and each is written again at its next
/// use.
const MAX_CACHE_BYTES: usize = 8 << 20;
const MAX_NAME_LEN: usize = 64 << 10;
/// The approximate size of a cache entry, apart from its text.
const CACHE_ENTRY_OVERHEAD: usize = 64;
/// The lock is normally held for microseconds, or for 100 ms if a cgroup throttles its holder.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

static MISSED: AtomicU64 = AtomicU64::new(0);
static LOG: Mutex<Option<Log>> = Mutex::new(None);

/// Until this is set, forks are not watched, so the lock must not be touched.
static IS_OPEN: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_USING_LOG: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub struct Log {
    /// Numbers this process's recordings, starting from one.
    pub generation: u32,
    pub opened_at: i64,
    pub dropped: u64,
    pub devices: HashSet<u32>,
    pub stacks: StackCache,
    chunk: Chunk,
    full_chunks: Vec<Chunk>,
    names: HashMap<Box<[u8]>, Id>,
    frames: HashMap<(Option<Id>, Location), Id>,
    cache_bytes: usize,
    last_id: Id,
}

/// Runs `work`, which adds one record, if this process is recording. It must not call CUDA or
/// CUPTI, since they hold their own locks while they call the recorder.
pub fn with<T>(work: impl FnOnce(&mut Log) -> T) -> Option<T> {
    with_many(1, work)
}

/// Like [`with`], for work that loses no record if it cannot run.
pub fn with_state<T>(work: impl FnOnce(&mut Log) -> T) -> Option<T> {
    with_many(0, work)
}

/// Like [`with`], for work that adds this many records. They count as dropped if it cannot run.
pub fn with_many<T>(records: usize, work: impl FnOnce(&mut Log) -> T) -> Option<T> {
    // In a forked child, the lock may be held by a thread that no longer exists.
    if fork::is_child() || IS_USING_LOG.replace(true) {
        return None;
    }
    let _guard = ReentryGuard;
    let Some(mut log) = IS_OPEN.load(Acquire).then(lock)? else {
        MISSED.fetch_add(records as u64, Relaxed);
        return None;
    };
    log.as_mut().map(work)
}

/// Returns `None` after a timeout, since the holder may be suspended, or in a signal handler that
/// never returns. After one timeout, no thread waits again until the lock has been acquired once.
fn lock() -> Option<MutexGuard<'static, Option<Log>>> {
    static HAS_TIMED_OUT: AtomicBool = AtomicBool::new(false);
    let mut waiting_since = None;
    for tries in 0u32.. {
        let log = match LOG.try_lock() {
            Ok(log) => Some(log),
            Err(TryLockError::Poisoned(log)) => Some(log.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        };
        if log.is_some() {
            HAS_TIMED_OUT.store(false, Relaxed);
            return log;
        }
        if HAS_TIMED_OUT.load(Relaxed)
            || waiting_since.get_or_insert_with(Instant::now).elapsed() >= LOCK_TIMEOUT
        {
            break;
        }
        if tries < 200 { thread::yield_now() } else { thread::sleep(Duration::from_micros(50)) }
    }
    HAS_TIMED_OUT.store(true, Relaxed);
    None
}

/// Returns how many records were dropped because of lock timeouts since the last call.
pub fn take_missed() -> u64 {
    MISSED.swap(0, Relaxed)
}

struct ReentryGuard;

impl Drop for ReentryGuard {
    fn drop(&mut self) {
        IS_USING_LOG.set(false);
    }
}

pub fn open() {
    static LAST_GENERATION: AtomicU32 = AtomicU32::new(0);
    let generation = LAST_GENERATION.fetch_add(1, Relaxed) + 1;
    let log = Log { generation, opened_at: now(), ..Log::default() };
    if let Some(mut slot) = lock() {
        *slot = Some(log);
        IS_OPEN.store(true, Release);
    }
}

pub fn is_open() -> bool {
    IS_OPEN.load(Acquire)
}

/// Returns false if the log was abandoned, or if its lock could not be acquired.
pub fn close() -> bool {
    let was_reached = with_state(mem::take).is_some();
    IS_OPEN.swap(false, Release) && was_reached
}

/// Call this on a thread that will not resume its work, such as one that exits from a signal
/// handler. If it was interrupted inside [`with`], the log is abandoned so that no thread waits for
/// its lock.
pub fn abandon_if_interrupted() -> bool {
    IS_USING_LOG.get() && IS_OPEN.swap(false, Release)
}

impl Log {
    pub fn push(&mut self, time: i64, record: &Record) {
        self.writable_chunk().push(time, record);
    }

    pub fn define(&mut self, record: &Record) {
        self.writable_chunk().define(record);
    }

    fn writable_chunk(&mut self) -> &mut Chunk {
        if self.chunk.is_full() {
            let full = mem::take(&mut self.chunk);
            if self.full_chunks.len() < MAX_FULL_CHUNKS {
                self.full_chunks.push(full);
            } else {
                self.dropped += full.count();
                self.clear_caches();
            }
        }
        &mut self.chunk
    }

    /// Returns an ID for a name or a stack whose cache entry takes `bytes`.
    pub fn new_id(&mut self, bytes: usize) -> Id {
        if self.cache_bytes > MAX_CACHE_BYTES {
            self.clear_caches();
        }
        self.cache_bytes += CACHE_ENTRY_OVERHEAD + bytes;
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }

    pub fn name(&mut self, text: &[u8]) -> Id {
        let text = &text[..text.len().min(MAX_NAME_LEN)];
        self.names.get(text).copied().unwrap_or_else(|| {
            let id = self.new_id(text.len());
            self.define(&Record::Name { id, text: String::from_utf8_lossy(text).into() });
            self.names.insert(text.into(), id);
            id
        })
    }

    /// Returns the ID of a sampled frame, which stands for its callers too.
    pub fn frame(&mut self, caller: Option<Id>, location: Location) -> Id {
        self.frames.get(&(caller, location)).copied().unwrap_or_else(|| {
            let id = self.new_id(0);
            self.define(&Record::Frame { id, caller, location });
            self.frames.insert((caller, location), id);
            id
        })
    }

    /// Call this when chunks were lost, since they may have held the only definition of a name.
    pub fn clear_caches(&mut self) {
        (self.names, self.frames, self.stacks, self.cache_bytes) = Default::default();
    }

    /// Takes the chunks that are ready to write, and the number of records dropped since the last
    /// call.
    pub fn take(&mut self) -> (Vec<Chunk>, u64) {
        let mut chunks = mem::take(&mut self.full_chunks);
        chunks.extend(Some(mem::take(&mut self.chunk)).filter(|chunk| chunk.count() > 0));
        (chunks, mem::take(&mut self.dropped))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_suspended_lock_holder_drops_records_without_blocking_the_program() {
        open();
        let ((entered, has_entered), (resume, is_resumed)) = (mpsc::channel(), mpsc::channel());
        let holder = thread::spawn(move || {
            with(|_| entered.send(()).map(|()| is_resumed.recv_timeout(60 * LOCK_TIMEOUT)))
        });
        has_entered.recv().unwrap();
        assert!((0..1000).all(|_| with_many(2, |_| ()).is_none()));
        assert_eq!(take_missed(), 2000);

        resume.send(()).unwrap();
        assert_eq!(holder.join().unwrap(), Some(Ok(Ok(()))));
        assert_eq!((with(|_| 7), take_missed(), close()), (Some(7), 0, true));
    }
}
