//! Holds records from every thread until the next flush, in bounded memory.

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

use busway_data::recording::{Chunk, Id, Record};
use busway_host::fork;
use foldhash::{HashMap, HashSet};

use crate::{clock::now, stack_cache::StackCache};

/// Chunks of 1 MiB. More pile up only behind a disk that has stalled.
const MOST_WAITING: usize = 32;
/// Past this many bytes of names, they are forgotten, and written again as they come up.
const MOST_REMEMBERED: usize = 8 << 20;
const LONGEST_NAME: usize = 64 << 10;
/// About what an entry costs beside its text.
const ENTRY: usize = 64;
/// A holder that runs needs microseconds, and one that is throttled by its cgroup 100 ms.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

static MISSED: AtomicU64 = AtomicU64::new(0);
static LOG: Mutex<Option<Log>> = Mutex::new(None);

/// Until this is set, forks are not watched, so the lock must not be touched.
static IS_OPEN: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub struct Log {
    /// Counts this process's recordings from one.
    pub number: u32,
    pub opened_at: i64,
    pub dropped: u64,
    pub devices: HashSet<u32>,
    pub stacks: StackCache,
    chunk: Chunk,
    waiting: Vec<Chunk>,
    names: HashMap<Box<[u8]>, Id>,
    remembered: usize,
    last_id: Id,
}

/// Runs `work` if this process is recording. It must not call CUDA or CUPTI, whose own locks are
/// held while they call us.
pub fn with<T>(work: impl FnOnce(&mut Log) -> T) -> Option<T> {
    with_many(1, work)
}

/// As [`with`], for work that adds this many records, which count as dropped if it cannot run.
pub fn with_many<T>(records: usize, work: impl FnOnce(&mut Log) -> T) -> Option<T> {
    // A forked child may have the lock held by a thread that it lacks.
    if fork::is_child() || IS_INSIDE.replace(true) {
        return None;
    }
    let _leave = Leave;
    let Some(mut log) = IS_OPEN.load(Acquire).then(lock)? else {
        MISSED.fetch_add(records as u64, Relaxed);
        return None;
    };
    log.as_mut().map(work)
}

/// Gives up if the holder does not let go: it may be suspended, or in
/// a signal handler that never returns. After that, nobody waits until the lock has been free once.
fn lock() -> Option<MutexGuard<'static, Option<Log>>> {
    static IS_STUCK: AtomicBool = AtomicBool::new(false);
    let mut waiting_since = None;
    for tries in 0u32.. {
        let log = match LOG.try_lock() {
            Ok(log) => Some(log),
            Err(TryLockError::Poisoned(log)) => Some(log.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        };
        if log.is_some() {
            IS_STUCK.store(false, Relaxed);
            return log;
        }
        if IS_STUCK.load(Relaxed)
            || waiting_since.get_or_insert_with(Instant::now).elapsed() >= LONGEST_WAIT
        {
            break;
        }
        if tries < 200 { thread::yield_now() } else { thread::sleep(Duration::from_micros(50)) }
    }
    IS_STUCK.store(true, Relaxed);
    None
}

/// How many records the lock has kept out since the last call.
pub fn take_missed() -> u64 {
    MISSED.swap(0, Relaxed)
}

struct Leave;

impl Drop for Leave {
    fn drop(&mut self) {
        IS_INSIDE.set(false);
    }
}

pub fn open() {
    static OPENED: AtomicU32 = AtomicU32::new(0);
    let number = OPENED.fetch_add(1, Relaxed) + 1;
    let log = Log { number, opened_at: now(), ..Log::default() };
    if let Some(mut place) = lock() {
        *place = Some(log);
        IS_OPEN.store(true, Release);
    }
}

pub fn is_open() -> bool {
    IS_OPEN.load(Acquire)
}

/// Gives false if the log had been abandoned, or its last records are out of reach.
pub fn close() -> bool {
    let was_reached = with_many(0, mem::take).is_some();
    IS_OPEN.swap(false, Release) && was_reached
}

/// For a thread that will not return to what it was doing. If that was [`with`], gives the log up so
/// that nobody waits for it.
pub fn abandon_if_interrupted() -> bool {
    IS_INSIDE.get() && IS_OPEN.swap(false, Release)
}

impl Log {
    pub fn push(&mut self, time: i64, record: &Record) {
        self.room().push(time, record);
    }

    pub fn define(&mut self, record: &Record) {
        self.room().define(record);
    }

    fn room(&mut self) -> &mut Chunk {
        if self.chunk.is_full() {
            let full = mem::take(&mut self.chunk);
            if self.waiting.len() < MOST_WAITING {
                self.waiting.push(full);
            } else {
                self.dropped += full.count();
                self.forget();
            }
        }
        &mut self.chunk
    }

    /// For something that takes `bytes` to remember.
    pub fn new_id(&mut self, bytes: usize) -> Id {
        if self.remembered > MOST_REMEMBERED {
            self.forget();
        }
        self.remembered += ENTRY + bytes;
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }

    pub fn name(&mut self, text: &[u8]) -> Id {
        let text = &text[..text.len().min(LONGEST_NAME)];
        self.names.get(text).copied().unwrap_or_else(|| {
            let id = self.new_id(text.len());
            self.define(&Record::Name { id, text: String::from_utf8_lossy(text).into() });
            self.names.insert(text.into(), id);
            id
        })
    }

    /// Call when chunks were lost, as they may have held the only copy of a name.
    pub fn forget(&mut self) {
        (self.names, self.stacks, self.remembered) = Default::default();
    }

    /// What is ready for the file, and how many records were dropped since the last call.
    pub fn take(&mut self) -> (Vec<Chunk>, u64) {
        let mut chunks = mem::take(&mut self.waiting);
        chunks.extend(Some(mem::take(&mut self.chunk)).filter(|chunk| chunk.count() > 0));
        (chunks, mem::take(&mut self.dropped))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_holder_that_is_suspended_costs_records_and_never_the_program() {
        open();
        let ((entered, has_entered), (resume, is_resumed)) = (mpsc::channel(), mpsc::channel());
        let holder = thread::spawn(move || {
            with(|_| entered.send(()).map(|()| is_resumed.recv_timeout(60 * LONGEST_WAIT)))
        });
        has_entered.recv().unwrap();
        assert!((0..1000).all(|_| with_many(2, |_| ()).is_none()));
        assert_eq!(take_missed(), 2000);

        resume.send(()).unwrap();
        assert_eq!(holder.join().unwrap(), Some(Ok(Ok(()))));
        assert_eq!((with(|_| 7), take_missed(), close()), (Some(7), 0, true));
    }
}
