//! Gives each part of a batch an offset, and finds the parts of each piece and each DMA.

use std::sync::OnceLock;

use busway_cuda::{DevicePtr, Event, StreamRef, segments::Segment};
use busway_host::{
    stores::Stores,
    workers::{Job, Task},
};

use crate::{
    Bypass, Direction, Engine, Error, Result, Transfer, plan,
    segment_copies::{SegmentCopies, Staging},
    staging::StagedCopy,
};

/// Each part starts on a cache line, so that no element spans two pieces.
const ALIGNMENT: usize = 64;

pub trait Part: Sync {
    const DIRECTION: Direction;

    fn device(&self) -> DevicePtr;
    fn size(&self) -> usize;

    /// Whether it is an unconverted file in a batch or a load of at least [`plan::LONG_READ`].
    fn is_in_long_read(&self, _batch_len: usize) -> bool {
        false
    }

    /// Moves `len` of its bytes, from `offset` on, between the host and `staged`.
    ///
    /// # Safety
    /// Both ranges must be valid, and begin and end at elements.
    unsafe fn stage(
        &self,
        offset: usize,
        staged: *mut u8,
        len: usize,
        stores: Stores,
    ) -> Result<()>;
}

pub struct BatchLayout<'a, P> {
    /// The parts that are not empty, each with its offset.
    parts: Vec<(usize, &'a P)>,
    len: usize,
    stream: StreamRef<'a>,
    has_dma_batches: bool,
    /// The first error that a worker got.
    failure: OnceLock<Error>,
}

impl<'a, P: Part> BatchLayout<'a, P> {
    pub fn new(parts: impl IntoIterator<Item = &'a P>, stream: StreamRef<'a>) -> Self {
        let mut len = 0usize;
        let place = |part: &'a P| {
            let start = len.next_multiple_of(ALIGNMENT);
            len = start + part.size();
            (start, part)
        };
        let parts = parts.into_iter().filter(|part| part.size() > 0).map(place).collect();
        Self { parts, len, stream, has_dma_batches: false, failure: OnceLock::new() }
    }

    pub fn parts(&self) -> impl Iterator<Item = &'a P> {
        self.parts.iter().map(|part| part.1)
    }

    /// Whether the ring beats a driver call for each part.
    pub fn gains(&self) -> bool {
        self.parts.len() >= plan::MIN_SEGMENTS || self.len >= Transfer::MIN_LEN
    }

    /// `cuMemcpyBatchAsync` refuses the legacy stream, so many DMAs go on the per-thread stream instead.
    /// Events keep them in the legacy stream's order against every other stream.
    ///
    /// # Safety
    /// As for [`Engine::stage_batch`].
    pub unsafe fn stage(&mut self, engine: &Engine) -> std::result::Result<(), Bypass> {
        self.has_dma_batches = engine.has_dma_batches;
        let dmas = || self.parts().filter(|part| part.size() > plan::MAX_SEGMENT).count();
        if !self.has_dma_batches
            || self.stream != StreamRef::LEGACY
            || dmas() < plan::MIN_DMAS_TO_LEAVE_LEGACY
        {
            // SAFETY: passed on from the caller.
            return unsafe { engine.stage_batch(self) };
        }
        // SAFETY: the engine's context is alive during the call.
        let event = unsafe { Event::new(false) }?;
        let order =
            |first, then: StreamRef<'_>| event.record(first).and_then(|()| then.wait_for(&event));
        order(StreamRef::LEGACY, StreamRef::PER_THREAD)?;
        self.stream = StreamRef::PER_THREAD;
        // SAFETY: passed on from the caller.
        let staged = unsafe { engine.stage_batch(self) };
        order(StreamRef::PER_THREAD, StreamRef::LEGACY)?;
        staged
    }

    pub fn take_failure(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// For each part in the range: the offset in the part, the offset in the range, and the length.
    fn within(&self, offset: usize, len: usize) -> impl Iterator<Item = (&P, usize, usize, usize)> {
        let first = self.parts.partition_point(|(start, part)| start + part.size() <= offset);
        let parts = self.parts[first..].iter().take_while(move |part| part.0 < offset + len);
        parts.map(move |&(start, part)| {
            let (from, to) = (start.max(offset), (start + part.size()).min(offset + len));
            (part, from - start, from - offset, to - from)
        })
    }
}

impl<P: Part> Job for BatchLayout<'_, P> {
    unsafe fn run(&self, offset: usize, staged: *mut u8, len: usize, stores: Stores) {
        for (part, in_part, in_range, len) in self.within(offset, len) {
            let stores = if part.is_in_long_read(self.len) { Stores::Cached } else { stores };
            if self.failure.get().is_none()
                // SAFETY: the caller guarantees the staged range, and the part its own.
                && let Err(error) = unsafe { part.stage(in_part, staged.add(in_range), len, stores) }
            {
                let _ = self.failure.set(error);
            }
        }
    }
}

impl<P: Part> StagedCopy for BatchLayout<'_, P> {
    fn direction(&self) -> Direction {
        P::DIRECTION
    }

    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> StreamRef<'_> {
        self.stream
    }

    fn task(&self, offset: usize, staged: *mut u8, len: usize, stores: Stores) -> Task {
        Task::of(self, offset, staged, len, stores)
    }

    unsafe fn enqueue(
        &self,
        offset: usize,
        staged: *mut u8,
        len: usize,
    ) -> busway_cuda::Result<()> {
        let segments = self.within(offset, len).map(|(part, in_part, in_range, len)| Segment {
            device: part.device() + in_part as u64,
            offset: in_range as u32,
            len: len as u32,
        });
        let copies = SegmentCopies {
            staging: Staging::Host(staged),
            direction: P::DIRECTION,
            stream: self.stream,
            has_dma_batches: self.has_dma_batches,
            max_for_kernel: plan::MAX_SEGMENT,
        };
        // SAFETY: the caller guarantees the staged range, and each part its own.
        unsafe { copies.enqueue(segments) }
    }
}
