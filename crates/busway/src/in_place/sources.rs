//! The mappings that the program uploads from, and the decision to pin parts of them.

use std::{
    collections::HashSet,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use busway_cuda::{Context, driver, sys::CUresult};
use busway_host::{
    Area, fork,
    mapped_file::{Lookup, Lookups, MappedFile, contains},
    workers::Backoff,
};
use busway_tensors::upload_history::UploadHistory;

use super::{
    NotInPlace, budget, monitor,
    pinned_file::{PinnedFile, chunk_range, chunks_of},
};

/// Past this many mappings, the oldest one that is not pinned is forgotten.
const MAX_SOURCES: usize = 256;

/// How long a source is left alone after its first refusal. Each further one doubles that.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_DOUBLINGS: u32 = 11;

/// One of the program's file mappings, as one context has used it.
pub struct Source {
    context: Context,
    /// This is how it was at the last look. Only [`MappedFile::is_mapped_at`] proves anything.
    area: Area,
    min_len: usize,
    history: UploadHistory,
    pub pinned: Option<PinnedFile>,
    /// The address of the last upload, at which the monitor checks that the file is still mapped.
    pub last_used: usize,
    refusal: Option<(NotInPlace, Instant)>,
    refusals: u32,
}

pub struct Sources {
    pub list: Vec<Source>,
    /// Files that no new upload uses, and that are yet to be unpinned.
    pub retired: Vec<PinnedFile>,
    lookups: Lookups,
    /// Why nothing may be pinned, and until when. No time means for good.
    suspension: Option<(NotInPlace, Option<Instant>)>,
}

static SOURCES: Mutex<Sources> = Mutex::new(Sources {
    list: Vec::new(),
    retired: Vec::new(),
    lookups: Lookups::new(),
    suspension: None,
});

impl Sources {
    /// The lock is never held while waiting for a stream.
    pub fn lock() -> MutexGuard<'static, Self> {
        fork::watch();
        SOURCES.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lock_within(limit: Duration) -> Option<MutexGuard<'static, Self>> {
        fork::watch();
        let mut backoff = Backoff::default();
        loop {
            match SOURCES.try_lock() {
                Ok(sources) => return Some(sources),
                Err(_) if backoff.idle_time() >= limit => return None,
                Err(_) => backoff.pause_unless(false),
            }
        }
    }

    /// The index of the source that holds this range, if it seems to be in a mapped file.
    pub fn find(&mut self, context: Context, range: &Range<usize>) -> Option<usize> {
        let holds =
            |source: &Source| source.context == context && contains(&source.area.range, range);
        let known = self.list.iter().position(holds);
        if known.is_some_and(|index| self.list[index].missing_len(range) == 0) {
            return known;
        }
        match (self.lookups.look_at(range), known) {
            (Lookup::Skipped, _) => known,
            (Lookup::File { area, .. }, Some(index)) if area.file == self.list[index].area.file => {
                known
            }
            (Lookup::File { area, min_len }, _) => self.add(context, area, min_len),
            (Lookup::Other, _) => {
                known.into_iter().for_each(|index| self.remove(index));
                None
            }
        }
    }

    fn add(&mut self, context: Context, area: Area, min_len: usize) -> Option<usize> {
        let overlaps = |source: &Source| {
            let range = &source.area.range;
            source.context == context
                && range.start < area.range.end
                && area.range.start < range.end
        };
        while let Some(index) = self.list.iter().position(overlaps) {
            self.remove(index);
        }
        if self.list.len() == MAX_SOURCES {
            self.remove(self.list.iter().position(|source| source.pinned.is_none())?);
        }
        self.list.push(Source {
            context,
            history: UploadHistory::default(),
            last_used: area.range.start,
            area,
            min_len,
            pinned: None,
            refusal: None,
            refusals: 0,
        });
        Some(self.list.len() - 1)
    }

    fn remove(&mut self, index: usize) {
        self.retire(index);
        self.list.remove(index);
    }

    fn retire(&mut self, index: usize) {
        if let Some(file) = self.list[index].pinned.take().filter(PinnedFile::has_pins) {
            self.retired.push(file);
            monitor::wake();
        }
    }

    /// The index of the source that still uses this file.
    pub fn position(&self, file: &Arc<MappedFile>) -> Option<usize> {
        let uses = |pinned: &PinnedFile| Arc::ptr_eq(&pinned.file, file);
        self.list.iter().position(|source| source.pinned.as_ref().is_some_and(uses))
    }

    /// Stops using a file whose pinned pages may no longer be those of the program's mapping.
    pub fn invalidate(&mut self, file: &Arc<MappedFile>) {
        if let Some(index) = self.position(file) {
            self.retire(index);
            self.list[index].refuse(NotInPlace::Changed);
            self.list[index].history = UploadHistory::default();
        }
    }

    /// Retires every file, and pins nothing for a while or for good.
    pub fn suspend(&mut self, reason: NotInPlace, time: Option<Duration>) {
        (0..self.list.len()).for_each(|index| self.retire(index));
        if !matches!(self.suspension, Some((_, None))) {
            self.suspension = Some((reason, time.map(|time| Instant::now() + time)));
        }
    }

    pub fn files(&mut self) -> impl Iterator<Item = &mut PinnedFile> {
        self.list.iter_mut().filter_map(|source| source.pinned.as_mut()).chain(&mut self.retired)
    }

    /// Notes an upload, and says why it cannot be made in place even after a [`pin`](Self::pin).
    pub fn record(&mut self, index: usize, range: &Range<usize>) -> Result<(), NotInPlace> {
        let source = &mut self.list[index];
        source.last_used = range.start;
        if range.len() < source.min_len {
            return Err(NotInPlace::OldKernel);
        }
        let needed = source.missing_len(range);
        if needed == 0 {
            return Ok(());
        }
        let start = source.area.range.start;
        let is_due = source.history.record(range.start - start..range.end - start, needed);
        let now = Instant::now();
        match (self.suspension, source.refusal) {
            (Some((reason, until)), _) if until.is_none_or(|until| now < until) => Err(reason),
            (_, Some((reason, until))) if now < until => Err(reason),
            _ => is_due.then_some(()).ok_or(NotInPlace::FirstRead),
        }
    }

    /// Pins what an upload lacks, and returns how many bytes that was. Its context must be current.
    pub fn pin(&mut self, index: usize, range: &Range<usize>) -> Result<usize, NotInPlace> {
        let needed = self.list[index].missing_len(range);
        if needed == 0 {
            return Ok(0);
        }
        let result = self.try_pin(index, range, needed);
        if let Err(reason) = result {
            let source = &mut self.list[index];
            source.refuse(reason);
            if reason == NotInPlace::Changed
                || source.pinned.as_ref().is_some_and(|it| !it.has_pins())
            {
                self.retire(index);
            }
            if reason == NotInPlace::LowMemory {
                // Files that were loaded and unmapped may be why the rest seem not to fit.
                self.forget_unmapped();
            }
        } else {
            monitor::wake();
        }
        result.map(|()| needed)
    }

    fn try_pin(
        &mut self,
        index: usize,
        range: &Range<usize>,
        needed: usize,
    ) -> Result<(), NotInPlace> {
        let context = self.list[index].context;
        // Without `cuCtxRecordEvent` or the monitor, memory could not be given back safely.
        if driver::load()?.cuCtxRecordEvent.is_none()
            || context.device()?.shares_host_memory()?
            || !monitor::start()
        {
            return Err(NotInPlace::Refused);
        }
        if !budget::may_pin(needed, self.mapped_len(), context.free_memory()?) {
            return Err(NotInPlace::LowMemory);
        }
        let pinned = self.list[index].open(range)?;
        let missing = Vec::from_iter(pinned.missing(range));
        // Pinning would read the rest from the disk, and the program may never need it.
        if !missing.iter().all(|&chunk| pinned.file.is_mostly_cached(&pinned.range_of(chunk))) {
            return Err(NotInPlace::NotCached);
        }
        let result = missing.into_iter().try_for_each(|chunk| pinned.pin(chunk));
        let code = result.as_ref().err().and_then(busway_cuda::Error::code);
        if let Some(CUresult::CUDA_ERROR_OUT_OF_MEMORY | CUresult::CUDA_ERROR_NOT_SUPPORTED) = code
        {
            // Where pinned memory is capped, the program and the rings need it more.
            self.suspend(NotInPlace::Refused, None);
        }
        Ok(result?)
    }

    /// The bytes of all the mappings that the program has uploaded from.
    fn mapped_len(&self) -> usize {
        let ranges = self.list.iter().map(|source| &source.area.range);
        HashSet::<_>::from_iter(ranges).into_iter().map(Range::len).sum()
    }

    fn forget_unmapped(&mut self) {
        let file_at = |address| Area::at(address)?.file;
        self.list.retain(|it| it.pinned.is_some() || file_at(it.last_used) == it.area.file);
    }
}

impl Source {
    /// The bytes that would have to be pinned for an upload.
    fn missing_len(&self, range: &Range<usize>) -> usize {
        let area = &self.area.range;
        match self.pinned.as_ref().filter(|pinned| contains(&pinned.file.range(), range)) {
            Some(pinned) => pinned.missing(range).map(|chunk| pinned.range_of(chunk).len()).sum(),
            None => chunks_of(area.start, range).map(|chunk| chunk_range(area, chunk).len()).sum(),
        }
    }

    fn refuse(&mut self, reason: NotInPlace) {
        // Other parts of the file may be cached, and should not wait long for this one.
        let doublings = if reason == NotInPlace::NotCached { 0 } else { self.refusals };
        self.refusal = Some((reason, Instant::now() + FIRST_PAUSE * (1 << doublings)));
        self.refusals = MAX_DOUBLINGS.min(self.refusals.max(doublings + 1));
    }

    /// The file's second mapping, if that holds what the program has in this range.
    fn open(&mut self, range: &Range<usize>) -> Result<&mut PinnedFile, NotInPlace> {
        let pinned = match self.pinned.take() {
            Some(pinned) => pinned,
            None => {
                let area = Area::at(range.start).filter(|it| it.file == self.area.file);
                PinnedFile::new(
                    self.context,
                    MappedFile::open(&area.ok_or(NotInPlace::Changed)?, monitor::thread_id())?,
                )
            }
        };
        let pinned = self.pinned.insert(pinned);
        let is_current = contains(&pinned.file.range(), range)
            && pinned.file.is_unchanged()
            && pinned.file.is_mapped_at(range);
        is_current.then_some(pinned).ok_or(NotInPlace::Changed)
    }
}
