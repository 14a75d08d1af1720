//! Pinned memory for a batch of downloads that is too small for the ring.
//!
//! The driver synchronises for each download into pageable memory. Downloads into this buffer are
//! queued, and share one synchronisation.

use busway_cuda::{Context, PinnedMapping, Result};
use busway_host::{Mapping, NumaNode, stores::Stores, workers::Job};

use crate::{plan::SMALL_DOWNLOADS, staging::StagedCopy};

pub struct SmallDownloadBuffer {
    memory: PinnedMapping,
    /// It could not be pinned, or after an error a DMA may still write to it.
    poisoned: bool,
}

impl SmallDownloadBuffer {
    pub fn new(context: Context, node: Option<&NumaNode>) -> Option<Self> {
        // SAFETY: the context is alive during each copy, and unpins the buffer if it ends first.
        let memory = unsafe { PinnedMapping::new(context, Mapping::new(SMALL_DOWNLOADS, node)?) };
        Some(Self { memory, poisoned: false })
    }

    pub fn is_pinned(&self) -> bool {
        self.memory.is_pinned()
    }

    /// Whether it can be used. It pins at the first use, and again after a device reset.
    pub fn make_ready(&mut self) -> bool {
        self.poisoned =
            self.poisoned || !(self.memory.refresh() || self.memory.pin(SMALL_DOWNLOADS).is_ok());
        !self.poisoned
    }

    /// Returns once the downloads are complete.
    ///
    /// # Safety
    /// The buffer must be ready, and the batch no longer than [`SMALL_DOWNLOADS`], with valid ranges.
    pub unsafe fn receive(&mut self, batch: &(impl StagedCopy + Job)) -> Result<()> {
        let start = self.memory.start();
        // SAFETY: passed on from the caller.
        let enqueued = unsafe { batch.enqueue(0, start, batch.len()) };
        batch.stream().synchronize().inspect_err(|_| self.poisoned = true).and(enqueued)?;
        // SAFETY: as above, and the bytes have arrived.
        unsafe { batch.run(0, start, batch.len(), Stores::Cached) };
        Ok(())
    }
}
