//! A lossless form of an array that crosses the link in fewer bytes.

mod block;
mod chunk;
mod code;
mod plane;
mod unpacker;

use std::{
    ffi::c_void,
    mem::{self, ManuallyDrop},
    ops::Range,
    process, slice,
    sync::{Arc, Mutex, PoisonError},
};

use busway_cuda::{
    Context, Event, PrimaryContext, RelaxedCapture, call, sys::CU_MEMHOSTREGISTER_PORTABLE,
};
use bytemuck::Pod;

use crate::{Dtype, Engine, Error, Result, Source, Workers, mapping::Mapping};
use block::Element;
use chunk::CHUNK;
pub use unpacker::Unpacker;

/// Chunks start on a cache line.
const ALIGNMENT: usize = 64;

/// An array, packed without loss in pinned memory, which an [`Unpacker`] unpacks on the GPU as it
/// arrives. It is for data that crosses more than once.
///
/// Where memory cannot be pinned, it stays pageable and goes through the engine's ring. Dropping it
/// waits for the GPU.
///
/// ```no_run
/// # use busway::{cuda::*, Dtype, Engine, Packed, Source, Unpacker};
/// # let context = PrimaryContext::retain(Device::get(0)?)?;
/// let engine = Engine::new(*context)?;
/// let weights = vec![0.02f32; 1 << 26];
/// let packed = Packed::new(&engine, &Source::slice(&weights), Dtype::F32)?;
///
/// let mut buffer = DeviceBuffer::new(&context, packed.size())?;
/// Unpacker::new(&context, &engine)?.upload(&mut buffer, &packed, StreamRef::LEGACY)?;
/// # Ok::<(), busway::Error>(())
/// ```
pub struct Packed {
    mapping: ManuallyDrop<Mapping>,
    /// Their places in the mapping. One that did not shrink is raw.
    chunks: Vec<Range<usize>>,
    size: usize,
    element: Element,
    workers: &'static Workers,
    pinned_by: Option<Context>,
    /// The ends of uploads that may be under way.
    uploads: Mutex<Vec<Event>>,
    process: u32,
    /// The last field, so that the memory is unpinned while the context is alive.
    retained: Option<Arc<PrimaryContext>>,
}

/// A run of the array's bytes, as it is stored.
struct Part<'a> {
    unpacked: Range<usize>,
    stored: &'a [u8],
}

impl Part<'_> {
    fn is_raw(&self) -> bool {
        self.stored.len() == self.unpacked.len()
    }
}

impl Packed {
    /// Packs with all of the engine's threads. `dtype` is that of the bytes that the source gives,
    /// and decides only how well they shrink.
    pub fn new(engine: &Engine, source: &Source<'_>, dtype: Dtype) -> Result<Self> {
        let (size, element) = (source.size(), Element::of(dtype));
        if size % dtype.size() != 0 {
            return Err(Error::Layout(format!("{size} bytes are no whole number of {dtype}")));
        }
        let workers = engine.workers.unwrap_or_else(|| Workers::near(engine.device));
        let mut mapping = Mapping::new(size, workers).ok_or(Error::HostMemory(size))?;
        let mut chunks: Vec<Range<usize>> = Vec::new();
        for start in (0..size).step_by(CHUNK) {
            let (last, len) = (chunks.last().cloned().unwrap_or_default(), CHUNK.min(size - start));
            let place = last.end.next_multiple_of(ALIGNMENT);
            // Threads that fill one page would queue for its fault.
            mapping.populate(place..place + last.len().min(len), workers);
            let to = (mapping.start() + place) as *mut u8;
            // SAFETY: no chunk grows, so its place is at most its start.
            let size = unsafe { chunk::pack(workers, source, element, [start, len], to) }?;
            chunks.push(place..place + size);
        }
        let used = chunks.last().map_or(0, |last| last.end);
        mapping.truncate(used);
        let _guards = (engine.context.enter()?, RelaxedCapture::enter()?);
        let start = mapping.start() as *mut c_void;
        // SAFETY: the range is ours, and stays mapped while it is registered.
        let pin =
            || unsafe { call!(cuMemHostRegister_v2(start, used, CU_MEMHOSTREGISTER_PORTABLE)) };
        let pinned_by = (used > 0 && pin().is_ok()).then_some(engine.context);
        let (mapping, uploads, process) =
            (ManuallyDrop::new(mapping), Mutex::default(), process::id());
        let retained = engine.retained.clone();
        Ok(Self { mapping, chunks, size, element, workers, pinned_by, uploads, process, retained })
    }

    /// In bytes, once unpacked.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The bytes that it holds, and that cross the link.
    pub fn packed_size(&self) -> usize {
        self.chunks.iter().map(Range::len).sum()
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned_by.is_some()
    }

    /// Unpacks it on the CPU, into the start of `destination`.
    ///
    /// # Panics
    /// If `destination` is too short.
    pub fn unpack_into<T: Pod>(&self, destination: &mut [T]) {
        let destination: &mut [u8] = &mut bytemuck::cast_slice_mut(destination)[..self.size];
        for part in self.parts() {
            let out = &mut destination[part.unpacked.clone()];
            if part.is_raw() {
                out.copy_from_slice(part.stored);
            } else {
                chunk::unpack(self.workers, part.stored, self.element, out);
            }
        }
    }

    /// A chunk each, but raw neighbours are one.
    fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let whole =
            |one: &Range<usize>, other: &Range<usize>| [one.len(), other.len()] == [CHUNK; 2];
        self.chunks.chunk_by(whole).scan(0, |done, run| {
            let unpacked = *done..self.size.min(*done + run.len() * CHUNK);
            let (start, len) =
                (self.mapping.start() + run[0].start, run.iter().map(Range::len).sum());
            *done = unpacked.end;
            // SAFETY: the chunks are in the mapping, which nothing writes to any more.
            let stored = unsafe { slice::from_raw_parts(start as *const u8, len) };
            Some(Part { unpacked, stored })
        })
    }

    fn keep_until(&self, landed: Event) {
        let mut uploads = self.uploads.lock().unwrap_or_else(PoisonError::into_inner);
        uploads.retain(|earlier| earlier.is_complete() != Ok(true));
        uploads.push(landed);
    }
}

impl Drop for Packed {
    fn drop(&mut self) {
        let uploads = mem::take(self.uploads.get_mut().unwrap_or_else(PoisonError::into_inner));
        if self.process != process::id() {
            // A forked child has neither the mapping nor CUDA.
            return mem::forget((uploads, self.retained.take()));
        }
        let unpin = |context: Context| {
            let _guards = (context.enter()?, RelaxedCapture::enter()?);
            uploads.iter().try_for_each(Event::synchronize)?;
            // SAFETY: we registered it.
            unsafe { call!(cuMemHostUnregister(self.mapping.start() as *mut c_void)) }
        };
        if self.pinned_by.map_or(Ok(()), unpin).is_ok() || !self.mapping.is_registered() {
            // SAFETY: the GPU cannot reach it now.
            unsafe { ManuallyDrop::drop(&mut self.mapping) };
        }
    }
}
