//! A ring buffer in device memory, which holds packed chunks from their DMA until they are unpacked.
//!
//! DMAs run on a stream of their own, and wait only for the kernels that read what they overwrite.

use std::ops::Range;

use busway_cuda::{
    DevicePtr, Event, PrimaryContext, RelaxedCapture, Stream, StreamRef,
    unpack::{self, BLOCK, CHUNK, RUN_CHUNKS, Run},
};

use super::{
    array::{ALIGNMENT, Packed, chunks_of},
    ring_layout::find_room,
};
use crate::{Direction, Engine, RawDeviceMemory, Result, Source, Transfer, Upload, Waiting};

/// Segments are searched one by one, so tiny arrays must not make many.
const MAX_SEGMENTS: usize = 256;

pub struct Ring<'c> {
    engine: &'c Engine,
    start: DevicePtr,
    size: usize,
    copy_stream: Stream<'c>,
    /// The oldest is first.
    segments: Vec<Segment>,
    /// Where the last segment ends.
    next: usize,
    spare_events: Vec<Event>,
    /// While a graph is captured, the segments that it expects in the ring at each launch.
    pub preloads: Option<Vec<Preload>>,
    has_evicted: bool,
    pub uploaded_bytes: u64,
}

/// The chunks of one DMA.
pub struct Segment {
    /// It is `None` once the chunks are of no more use.
    array: Option<u64>,
    chunks: Range<usize>,
    place: Range<usize>,
    /// It is `None` if a graph's own event stands for it.
    filled: Option<Event>,
    /// The event after the last kernel that read it, and that kernel's stream.
    read: Option<(Event, usize)>,
}

pub struct Preload {
    pub array: u64,
    pub chunks: Range<usize>,
    pub offset: usize,
    pub filled: Event,
}

impl Segment {
    pub fn has_any(&self, array: &Packed, chunks: &Range<usize>) -> bool {
        self.array == Some(array.id) && overlap(&self.chunks, chunks)
    }
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

/// Every method needs the engine's context to be current.
impl<'c> Ring<'c> {
    /// # Safety
    /// The memory must be aligned to 64 bytes. Nothing else may use it until the ring is dropped.
    pub unsafe fn new(
        context: &'c PrimaryContext,
        engine: &'c Engine,
        (start, size): (DevicePtr, usize),
    ) -> Result<Self> {
        Ok(Self {
            engine,
            start,
            size,
            copy_stream: Stream::new(context)?,
            segments: Vec::new(),
            next: 0,
            spare_events: Vec::new(),
            preloads: None,
            has_evicted: false,
            uploaded_bytes: 0,
        })
    }

    pub fn memory(&self) -> (DevicePtr, usize) {
        (self.start, self.size)
    }

    pub fn copy_stream(&self) -> StreamRef<'_> {
        self.copy_stream.handle()
    }

    /// Starts the DMAs of those chunks that are not in the ring, and returns whether all had room
    /// outside the segments that are `kept`.
    ///
    /// # Safety
    /// The array must outlive the DMAs.
    pub unsafe fn prefetch(
        &mut self,
        array: &Packed,
        mut chunks: Range<usize>,
        kept: impl Fn(&Segment) -> bool,
    ) -> Result<bool> {
        while !chunks.is_empty() {
            if let Some(at) = self.find(array, chunks.start) {
                chunks.start = self.segments[at].chunks.end;
                continue;
            }
            // SAFETY: passed on from the caller.
            if !unsafe { self.fill(array, chunks.clone(), &kept) }? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Unpacks at least these bytes of the array, in the order of the stream. Returns whether all of
    /// their DMAs had been started before.
    ///
    /// # Safety
    /// The ring must have room for any one chunk. `to` must have room for the whole array, and both
    /// must outlive the stream's work.
    pub unsafe fn unpack(
        &mut self,
        array: &Packed,
        bytes: Range<usize>,
        to: DevicePtr,
        stream: StreamRef<'_>,
    ) -> Result<bool> {
        let (mut chunks, mut was_prefetched) = (chunks_of(&bytes), true);
        while !chunks.is_empty() {
            let Some(at) = self.find(array, chunks.start) else {
                was_prefetched = false;
                // A late DMA is short, so that it is unpacked during the next. A graph's are never late.
                let end = if self.preloads.is_some() { chunks.end } else { chunks.start + 1 };
                let is_due = |segment: &Segment| segment.has_any(array, &chunks);
                // SAFETY: passed on from the caller.
                let has_room = unsafe {
                    self.fill(array, chunks.start..end, is_due)?
                        || self.fill(array, chunks.start..end, |_| false)?
                };
                assert!(has_room, "the ring is smaller than a chunk");
                continue;
            };
            // SAFETY: passed on from the caller.
            unsafe { self.read(at, array, &bytes, to, stream) }?;
            chunks.start = self.segments[at].chunks.end;
        }
        Ok(was_prefetched)
    }

    /// Makes the next use of any array send it again.
    pub fn forget(&mut self) {
        self.segments.iter_mut().for_each(|segment| segment.array = None);
    }

    /// Makes later DMAs wait for the kernels that read the segments, and drops those.
    pub fn evict(&mut self, is_evicted: impl Fn(usize, &Segment) -> bool) -> Result<()> {
        for at in (0..self.segments.len()).rev() {
            if is_evicted(at, &self.segments[at]) {
                if let Some((read, _)) = &self.segments[at].read {
                    self.copy_stream.handle().wait_for(read)?;
                }
                let Segment { filled, read, .. } = self.segments.remove(at);
                self.spare_events.extend(filled.into_iter().chain(read.map(|read| read.0)));
                self.has_evicted = true;
            }
        }
        Ok(())
    }

    /// # Safety
    /// The array must outlive the DMA, and no kernel may be reading that place.
    pub unsafe fn send(
        &mut self,
        array: &Packed,
        chunks: Range<usize>,
        offset: usize,
    ) -> Result<()> {
        let (stored, to) = (array.stored(chunks), self.start + offset as u64);
        self.uploaded_bytes += stored.len() as u64;
        // SAFETY: passed on from the caller.
        unsafe { copy(self.engine, array, stored, to, self.copy_stream()) }
    }

    fn find(&self, array: &Packed, chunk: usize) -> Option<usize> {
        self.segments.iter().position(|segment| segment.has_any(array, &(chunk..chunk + 1)))
    }

    fn event(&mut self) -> Result<Event> {
        // SAFETY: the ring borrows the context.
        Ok(self.spare_events.pop().map_or_else(|| unsafe { Event::new(false) }, Ok)?)
    }

    /// Adds a segment with the first of these chunks, and as many more as have room.
    unsafe fn fill(
        &mut self,
        array: &Packed,
        chunks: Range<usize>,
        kept: impl Fn(&Segment) -> bool,
    ) -> Result<bool> {
        let size_up_to = |end| array.stored(chunks.start..end).len();
        let kept = self.segments.iter().filter(|one| kept(one)).map(|one| one.place.clone());
        let least = size_up_to(chunks.start + 1);
        let Some(room) = find_room(self.size, self.next, least, kept.collect()) else {
            return Ok(false);
        };
        // Half of the ring stays free for the next DMA while this one is unpacked.
        let most = room.len().min(self.size / 2);
        let further = (chunks.start + 1..chunks.end).take(RUN_CHUNKS - 1);
        let fits = |&one: &usize| size_up_to(one + 1) <= most && self.find(array, one).is_none();
        let chunks = chunks.start..chunks.start + 1 + further.take_while(fits).count();
        let place = room.start..(room.start + size_up_to(chunks.end)).next_multiple_of(ALIGNMENT);
        let is_full = self.segments.len() == MAX_SEGMENTS;
        self.evict(|at, segment| (is_full && at == 0) || overlap(&segment.place, &place))?;
        let filled = self.event()?;
        let filled = if let Some(preloads) = self.preloads.as_mut().filter(|_| !self.has_evicted) {
            let (array, chunks) = (array.id, chunks.clone());
            preloads.push(Preload { array, chunks, offset: place.start, filled });
            None
        } else {
            // SAFETY: passed on from the caller, and the place has been evicted.
            unsafe { self.send(array, chunks.clone(), place.start) }?;
            filled.record(self.copy_stream())?;
            Some(filled)
        };
        self.next = place.end;
        self.segments.push(Segment { array: Some(array.id), chunks, place, filled, read: None });
        Ok(true)
    }

    /// Unpacks the segment's part of these bytes.
    unsafe fn read(
        &mut self,
        at: usize,
        array: &Packed,
        bytes: &Range<usize>,
        to: DevicePtr,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let (segment, reader) = (&self.segments[at], stream.as_raw() as usize);
        match (&segment.read, &segment.filled) {
            (Some((_, last_reader)), _) if *last_reader == reader => {}
            // One event must follow every read.
            (Some((event, _)), _) | (None, Some(event)) => stream.wait_for(event)?,
            (None, None) => {
                let mut preloads = self.preloads.iter().flatten();
                let own = preloads.find(|preload| preload.offset == segment.place.start);
                stream.wait_at_each_launch(&own.expect("it is preloaded").filled)?;
            }
        }
        let (run, blocks) = run_of(array, segment, self.start, bytes, to);
        let read = match self.segments[at].read.take() {
            Some((event, _)) => event,
            None => self.event()?,
        };
        let (read, _) = self.segments[at].read.insert((read, reader));
        // SAFETY: we packed the chunks, and their place is not refilled until the kernel has run.
        unsafe { unpack::enqueue(&run, blocks, stream) }?;
        Ok(read.record(stream)?)
    }
}

fn run_of(
    array: &Packed,
    segment: &Segment,
    ring: DevicePtr,
    bytes: &Range<usize>,
    to: DevicePtr,
) -> (Run, u32) {
    let (start, end) = (segment.chunks.start * CHUNK, array.size.min(segment.chunks.end * CHUNK));
    let first_block = (bytes.start.max(start) - start) / BLOCK;
    let mut run = Run {
        packed: ring + segment.place.start as u64,
        to: to + start as u64,
        len: (end - start) as u32,
        width: array.element.width as u32,
        rotation: array.element.rotation,
        first_block: first_block as u32,
        raw_chunks: 0,
        offsets: [0; RUN_CHUNKS],
        packed_words: (segment.place.len() / 4) as u32,
    };
    let chunks = &array.chunks[segment.chunks.clone()];
    for (at, chunk) in chunks.iter().enumerate() {
        run.offsets[at] = ((chunk.start - chunks[0].start) / 4) as u32;
        run.raw_chunks |= u32::from(chunk.len() == CHUNK.min(end - start - at * CHUNK)) << at;
    }
    (run, ((bytes.end.min(end) - start).div_ceil(BLOCK) - first_block) as u32)
}

/// Sends some of an array's stored bytes. If they are not pinned, this waits for the stream.
///
/// # Safety
/// The destination must have room, and both must outlive the stream's work.
pub unsafe fn copy(
    engine: &Engine,
    array: &Packed,
    stored: &[u8],
    device: DevicePtr,
    stream: StreamRef<'_>,
) -> Result<()> {
    let (host, len) = (stored.as_ptr().cast_mut(), stored.len());
    // SAFETY: passed on from the caller.
    unsafe {
        if array.is_pinned() {
            let (direction, waiting) = (Direction::Upload, Waiting::Allowed);
            return Ok(Transfer { direction, host, device, len, stream, waiting }.enqueue()?);
        }
        let place = &mut RawDeviceMemory::new(device, len);
        engine.enqueue_uploads(&[Upload::new(place, Source::slice(stored))?], stream)
    }
}

impl Drop for Ring<'_> {
    fn drop(&mut self) {
        // A capture has only recorded its work.
        if self.preloads.is_none() && !busway_host::fork::is_child() {
            let _guards = (self.engine.context.enter(), RelaxedCapture::enter());
            let _ = self.evict(|_, _| true);
            let _ = self.copy_stream().synchronize();
        }
    }
}
