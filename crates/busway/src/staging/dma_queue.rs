//! The DMAs of one copy, between the ring and the GPU.

use busway_cuda::Result;

use super::{copy::StagedCopy, in_flight::InFlightDmas, ring::Ring};
use crate::plan::CHUNK;

/// Its offsets count from the start of the copy.
pub struct DmaQueue<'a, C> {
    copy: &'a C,
    ring: &'a Ring,
    dmas: &'a mut InFlightDmas,
    sent: usize,
}

impl<'a, C: StagedCopy> DmaQueue<'a, C> {
    pub fn new(copy: &'a C, ring: &'a Ring, dmas: &'a mut InFlightDmas) -> Self {
        Self { copy, ring, dmas, sent: 0 }
    }

    /// Where each byte is staged.
    pub fn places(&self) -> impl Fn(usize) -> *mut u8 + use<'a, C> {
        let (ring, start) = (self.ring, self.dmas.start());
        move |offset| ring.at(start + offset)
    }

    /// Bytes handed to the driver.
    pub fn sent(&self) -> usize {
        self.sent
    }

    pub fn in_flight(&self) -> usize {
        self.dmas.count()
    }

    /// The most that the next DMA can move.
    pub fn max_send(&self) -> usize {
        (CHUNK - self.sent % CHUNK).min(self.copy.len() - self.sent)
    }

    /// Starts the DMA of the next `len` bytes, at most [`max_send`](Self::max_send).
    ///
    /// # Safety
    /// The device range must be valid, and no worker may use this part of the ring until the DMA is complete.
    pub unsafe fn send(&mut self, len: usize) -> Result<()> {
        let (copy, offset, staged) = (self.copy, self.sent, self.places()(self.sent));
        // SAFETY: passed on from the caller.
        let enqueue = || unsafe { copy.enqueue(offset, staged, len) };
        self.dmas.push(copy.stream(), offset + len, enqueue)?;
        self.sent += len;
        Ok(())
    }

    /// Bytes whose DMA is complete.
    pub fn completed(&mut self) -> Result<usize> {
        self.dmas.poll()?;
        Ok(self.dmas.completed().saturating_sub(self.dmas.start()))
    }

    /// The offset before which no DMA still needs the ring, as of the last poll.
    pub fn free_until(&self) -> usize {
        (self.dmas.completed() + self.ring.active_len()).saturating_sub(self.dmas.start())
    }
}
