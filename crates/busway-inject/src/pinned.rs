//! The program's pinned ranges. Reading takes no lock, since `memcpy` does it, in signal handlers too.

use std::{
    ops::Range,
    ptr,
    sync::atomic::{AtomicPtr, AtomicUsize, Ordering::*},
};

use busway::Workers;

/// Past this many ranges, further ones go untracked and their copies stay with the C library.
const CAPACITY: usize = 4096;

/// The value of `start` while the entry's other fields are being written.
const CLAIMED: usize = usize::MAX;

struct Entry {
    /// Zero in a free entry.
    start: AtomicUsize,
    end: AtomicUsize,
    workers: AtomicPtr<Workers>,
}

static ENTRIES: [Entry; CAPACITY] = [const {
    Entry {
        start: AtomicUsize::new(0),
        end: AtomicUsize::new(0),
        workers: AtomicPtr::new(ptr::null_mut()),
    }
}; CAPACITY];

/// No entry past this has ever been used.
static USED: AtomicUsize = AtomicUsize::new(0);

/// Calls under way that may free pinned memory without naming it.
static SUSPENSIONS: AtomicUsize = AtomicUsize::new(0);

struct Pinned {
    range: Range<usize>,
    /// The pool that copies to and from it, unless it is small, write-combined or I/O memory.
    workers: Option<&'static Workers>,
}

impl Entry {
    fn read(&self) -> Option<Pinned> {
        let start = self.start.load(Acquire);
        let (end, workers) = (self.end.load(Acquire), self.workers.load(Acquire));
        let is_stable = start != 0 && start != CLAIMED && self.start.load(Acquire) == start;
        // SAFETY: `add` stores only null or a static reference.
        is_stable.then_some(Pinned { range: start..end, workers: unsafe { workers.as_ref() } })
    }

    fn free(&self, start: usize) -> bool {
        self.start.compare_exchange(start, 0, AcqRel, Relaxed).is_ok()
    }
}

fn used() -> &'static [Entry] {
    &ENTRIES[..USED.load(Acquire)]
}

fn overlapping(range: &Range<usize>) -> impl Iterator<Item = Pinned> {
    let overlaps =
        move |pinned: &Pinned| pinned.range.start < range.end && range.start < pinned.range.end;
    used().iter().filter_map(Entry::read).filter(overlaps)
}

pub fn add(range: Range<usize>, workers: Option<&'static Workers>) {
    let claim = |entry: &Entry| entry.start.compare_exchange(0, CLAIMED, AcqRel, Relaxed).is_ok();
    let Some(index) =
        ENTRIES.iter().position(|entry| entry.start.load(Relaxed) == 0 && claim(entry))
    else {
        return;
    };
    let entry = &ENTRIES[index];
    entry.end.store(range.end, Release);
    entry.workers.store(
        workers.map_or(ptr::null_mut(), |workers| ptr::from_ref(workers).cast_mut()),
        Release,
    );
    entry.start.store(range.start, Release);
    USED.fetch_max(index + 1, AcqRel);
}

pub fn remove(start: usize) {
    used().iter().any(|entry| entry.start.load(Relaxed) == start && entry.free(start));
}

/// Hides every range while `call` runs, then drops those that are no longer `is_pinned`.
pub fn suspend_during<T>(call: impl FnOnce() -> T, is_pinned: impl Fn(usize) -> bool) -> T {
    SUSPENSIONS.fetch_add(1, SeqCst);
    let result = call();
    for entry in used() {
        if let Some(Pinned { range, .. }) = entry.read()
            && !is_pinned(range.start)
        {
            entry.free(range.start);
        }
    }
    SUSPENSIONS.fetch_sub(1, SeqCst);
    result
}

pub fn overlaps(range: &Range<usize>) -> bool {
    overlapping(range).next().is_some()
}

/// The workers for a copy with one side wholly inside a pinned range, unless either side touches
/// memory that we leave alone.
pub fn workers_for_copy(sides: [Range<usize>; 2]) -> Option<&'static Workers> {
    let mut found = None;
    for side in &sides {
        for Pinned { range, workers } in overlapping(side) {
            let workers = workers?;
            if range.start <= side.start && side.end <= range.end {
                found = Some(workers);
            }
        }
    }
    found.filter(|_| SUSPENSIONS.load(SeqCst) == 0)
}

/// The workers of a pinned range through which the program could stage `len` bytes.
pub fn workers_for_staging(len: usize) -> Option<&'static Workers> {
    used()
        .iter()
        .filter_map(Entry::read)
        .filter(|pinned| pinned.range.len() >= len)
        .find_map(|pinned| pinned.workers)
}
