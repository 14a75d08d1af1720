//! Holds records from every thread until the next flush, in bounded memory.

use std::{
    cell::Cell,
    mem,
    sync::{
        Mutex, PoisonError, TryLockError,
        atomic::{AtomicBool, AtomicU32, Ordering::*},
    },
    thread,
    time::Duration,
};

use busway::host::guard;
use busway_data::recording::{Chunk, Id, Record};
use foldhash::{HashMap, HashSet};

use crate::{now, sites::KnownStacks};

/// Chunks of 1 MiB. More pile up only behind a disk that has stalled.
const MOST_WAITING: usize = 32;
/// Past this many bytes of names, they are forgotten, and written again as they come up.
const MOST_REMEMBERED: usize = 8 << 20;
const LONGEST_NAME: usize = 64 << 10;
/// About what an entry costs beside its text.
const ENTRY: usize = 64;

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
    pub stacks: KnownStacks,
    chunk: Chunk,
    waiting: Vec<Chunk>,
    names: HashMap<Box<[u8]>, Id>,
    remembered: usize,
    last_id: Id,
}

/// Runs `work` if this process is recording. It must not call CUDA or CUPTI, whose own locks are
/// held while they call us.
pub fn with<T>(work: impl FnOnce(&mut Log) -> T) -> Option<T> {
    // A forked child may have the lock held by a thread that it lacks.
    if guard::is_forked_child() || IS_INSIDE.replace(true) {
        return None;
    }
    let _leave = Leave;
    // Never a blocking wait: the holder may be in a signal handler that does not return.
    for tries in 0u32.. {
        match IS_OPEN.load(Acquire).then(|| LOG.try_lock())? {
            Ok(mut log) => return log.as_mut().map(work),
            Err(TryLockError::Poisoned(log)) => return log.into_inner().as_mut().map(work),
            Err(TryLockError::WouldBlock) if tries < 200 => thread::yield_now(),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_micros(50)),
        }
    }
    None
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
    *LOG.lock().unwrap_or_else(PoisonError::into_inner) = Some(log);
    IS_OPEN.store(true, Release);
}

pub fn is_open() -> bool {
    IS_OPEN.load(Acquire)
}

/// Gives false if the log had been abandoned.
pub fn close() -> bool {
    with(mem::take);
    IS_OPEN.swap(false, Release)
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
