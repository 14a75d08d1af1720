//! A mapped file's pinned chunks in one context.

use std::{
    mem,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use busway_cuda::{Context, Event, Result, registration, sys::CU_MEMHOSTREGISTER_READ_ONLY};
use busway_host::mapped_file::MappedFile;
use busway_tensors::thresholds::FILE_CHUNK as CHUNK;

use super::{budget::PINNED, busy_streams::BusyStreams, lease::Lease};

/// The indexes of the chunks that hold a range of a mapping that begins at `start`.
pub fn chunks_of(start: usize, range: &Range<usize>) -> Range<usize> {
    (range.start - start) / CHUNK..(range.end - start).div_ceil(CHUNK)
}

/// A chunk's addresses in the program's mapping.
pub fn chunk_range(mapping: &Range<usize>, chunk: usize) -> Range<usize> {
    let start = mapping.start + chunk * CHUNK;
    start..mapping.end.min(start + CHUNK)
}

/// It has events only while it has pinned chunks, by which the end of their context can be seen.
pub struct PinnedFile {
    pub context: Context,
    /// An upload holds a reference while it uses the chunks, which must stay pinned meanwhile.
    pub file: Arc<MappedFile>,
    is_pinned: Vec<bool>,
    pub lease: Lease,
    pub spare_events: Vec<Event>,
    /// When the last upload returned.
    pub last_return: Option<Instant>,
    pub busy: BusyStreams,
}

impl PinnedFile {
    pub fn new(context: Context, file: MappedFile) -> Self {
        Self {
            context,
            is_pinned: vec![false; file.range().len().div_ceil(CHUNK)],
            file: Arc::new(file),
            lease: Lease::default(),
            spare_events: Vec::new(),
            last_return: None,
            busy: BusyStreams::default(),
        }
    }

    /// The chunks that an upload of this range lacks. It must be within the file's range.
    pub fn missing(&self, range: &Range<usize>) -> impl Iterator<Item = usize> {
        chunks_of(self.file.range().start, range).filter(|&chunk| !self.is_pinned[chunk])
    }

    pub fn range_of(&self, chunk: usize) -> Range<usize> {
        chunk_range(&self.file.range(), chunk)
    }

    /// The context must be current.
    pub fn pin(&mut self, chunk: usize) -> Result<()> {
        let range = self.range_of(chunk);
        let (start, flags) = (self.file.alias(range.start), CU_MEMHOSTREGISTER_READ_ONLY);
        // SAFETY: the alias is ours, and `drop` keeps it mapped while any chunk is pinned.
        let result = unsafe { registration::register(start, range.len(), flags) };
        self.file.unmap_pages(&range);
        result?;
        self.is_pinned[chunk] = true;
        PINNED.fetch_add(range.len(), Relaxed);
        Ok(())
    }

    fn first_pinned(&self) -> Option<(usize, *mut u8)> {
        let chunk = self.is_pinned.iter().position(|&is_pinned| is_pinned)?;
        Some((chunk, self.file.alias(self.range_of(chunk).start)))
    }

    pub fn has_pins(&self) -> bool {
        self.first_pinned().is_some()
    }

    /// Unpins one chunk, after waiting for the GPU. The context must be current.
    pub fn unpin_one(&mut self) -> Result<()> {
        if let Some((chunk, start)) = self.first_pinned() {
            // SAFETY: `pin` registered it.
            unsafe { registration::unregister(start) }?;
            self.note_unpinned(chunk);
        }
        Ok(())
    }

    fn note_unpinned(&mut self, chunk: usize) {
        self.is_pinned[chunk] = false;
        PINNED.fetch_sub(self.range_of(chunk).len(), Relaxed);
    }

    /// Whether the context is still alive. If it is not, this forgets all that ended with it.
    pub fn has_context(&mut self) -> bool {
        if self.first_pinned().is_some_and(|(_, start)| registration::may_be_registered(start)) {
            return true;
        }
        self.lease.forget_events();
        self.spare_events.drain(..).for_each(mem::forget);
        while let Some((chunk, _)) = self.first_pinned() {
            self.note_unpinned(chunk);
        }
        false
    }
}

impl Drop for PinnedFile {
    fn drop(&mut self) {
        self.file.end_lease();
        if self.has_pins() {
            // The driver would take whatever was next mapped at these addresses for pinned memory.
            mem::forget(self.file.clone());
        }
    }
}
