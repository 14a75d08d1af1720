//! Copies between a staging buffer and many ranges of device memory: by a kernel, by
//! `cuMemcpyBatchAsync`, or with a `cuMemcpyAsync` each.

use busway_cuda::{
    DevicePtr, Result, StreamRef, call, dma_batch,
    segments::{self, Segment},
};

use crate::{Direction, Transfer, Waiting, plan};

/// The buffer in which the segments lie one after another.
#[derive(Clone, Copy)]
pub enum Staging {
    /// If it is not pinned, each segment gets its own call to the driver.
    Host(*mut u8),
    #[cfg_attr(not(feature = "checkpoints"), expect(dead_code, reason = "only a save uses it"))]
    Device(DevicePtr),
}

pub struct SegmentCopies<'s> {
    pub staging: Staging,
    /// An upload reads the staging buffer, and a download fills it.
    pub direction: Direction,
    pub stream: StreamRef<'s>,
    /// Whether the segments over [`plan::MAX_SEGMENT`] may go to `cuMemcpyBatchAsync`.
    pub has_dma_batches: bool,
    /// Of the segments that are left, the kernel takes those up to this length.
    pub max_for_kernel: usize,
}

impl SegmentCopies<'_> {
    /// # Safety
    /// Each segment must be valid on both sides, and its destination unshared, until the stream has run it.
    pub unsafe fn enqueue(&self, segments: impl IntoIterator<Item = Segment>) -> Result<()> {
        let (mut left, long): (Vec<_>, Vec<_>) =
            segments.into_iter().partition(|it| it.len as usize <= plan::MAX_SEGMENT);
        // SAFETY: passed on from the caller.
        unsafe {
            if long.len() < 2 || !self.by_batch(&long) {
                left.extend(long);
            }
            let fits_kernel = |it: &Segment| it.len as usize <= self.max_for_kernel;
            let short = || left.iter().copied().filter(fits_kernel);
            // Without a PTX compiler in the driver, each gets a DMA.
            if short().count() >= plan::MIN_SEGMENTS && self.by_kernel(short()).is_ok() {
                left.retain(|it| !fits_kernel(it));
            }
            left.into_iter().try_for_each(|segment| self.by_dma(segment))
        }
    }

    fn is_upload(&self) -> bool {
        self.direction == Direction::Upload
    }

    /// Returns whether all of them were queued.
    unsafe fn by_batch(&self, segments: &[Segment]) -> bool {
        let Staging::Host(start) = self.staging else { return false };
        self.has_dma_batches
            && self.stream != StreamRef::LEGACY
            // SAFETY: passed on from the caller.
            && unsafe { dma_batch::enqueue(start, segments, self.is_upload(), self.stream) }.is_ok()
    }

    unsafe fn by_kernel(&self, segments: impl Iterator<Item = Segment>) -> Result<()> {
        let blocks = Vec::from_iter(segments.flat_map(blocks));
        let (is_upload, stream) = (self.is_upload(), self.stream);
        // SAFETY: passed on from the caller.
        unsafe {
            match self.staging {
                Staging::Host(start) => segments::enqueue(start, &blocks, is_upload, stream),
                Staging::Device(start) => segments::enqueue_at(start, &blocks, is_upload, stream),
            }
        }
    }

    unsafe fn by_dma(&self, Segment { device, offset, len }: Segment) -> Result<()> {
        let (direction, stream, len) = (self.direction, self.stream, len as usize);
        // SAFETY: passed on from the caller.
        unsafe {
            match self.staging {
                Staging::Host(start) => {
                    let (host, waiting) = (start.add(offset as usize), Waiting::Allowed);
                    Transfer { direction, host, device, len, stream, waiting }.enqueue()
                }
                Staging::Device(start) => {
                    let place = start + u64::from(offset);
                    let (to, from) =
                        if self.is_upload() { (device, place) } else { (place, device) };
                    call!(cuMemcpyAsync(to, from, len, stream.as_raw()))
                }
            }
        }
    }
}

/// Splits a segment into the parts that one thread block copies.
fn blocks(Segment { device, offset, len }: Segment) -> impl Iterator<Item = Segment> {
    (0..len).step_by(plan::PER_BLOCK).map(move |done| Segment {
        device: device + u64::from(done),
        offset: offset + done,
        len: (plan::PER_BLOCK as u32).min(len - done),
    })
}
