//! Sends packed chunks to the GPU, and unpacks each while the next one is copied.

use busway_cuda::{
    DeviceBuffer, DevicePtr, Event, PrimaryContext, RelaxedCapture, Stream, StreamRef,
    unpack::{self, Chunk},
};

use super::{array::Packed, chunk::CHUNK};
use crate::{
    DeviceMemory, Direction, Engine, Error, RawDeviceMemory, Result, Source, Transfer, Upload,
    Waiting, batch::check_room,
};

/// One chunk is being copied, one is unpacked, and one covers a kernel that starts late.
const SLOTS: usize = 3;

/// Uploads [`Packed`] arrays.
pub struct Unpacker<'c> {
    context: &'c PrimaryContext,
    engine: &'c Engine,
    /// Chunks are copied on this stream, and are unpacked on the caller's.
    copy_stream: Stream<'c>,
    slots: [Option<Slot<'c>>; SLOTS],
    next_slot: usize,
}

struct Slot<'c> {
    memory: DeviceBuffer<'c>,
    filled: Event,
    emptied: Event,
}

impl<'c> Unpacker<'c> {
    /// The most device memory that one takes, in bytes.
    pub const MEMORY: usize = SLOTS * CHUNK;

    /// The engine must be of this context.
    pub fn new(context: &'c PrimaryContext, engine: &'c Engine) -> Result<Self> {
        if engine.context != **context {
            return Err(Error::WrongDevice);
        }
        Ok(Self {
            context,
            engine,
            copy_stream: Stream::new(context)?,
            slots: Default::default(),
            next_slot: 0,
        })
    }

    /// Fills the start of `destination` after the stream's earlier work, and returns when it is there.
    pub fn upload(
        &mut self,
        destination: &mut impl DeviceMemory,
        packed: &Packed,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let _entered = self.engine.enter(stream)?;
        // SAFETY: both are borrowed until the wait has ended.
        unsafe { self.send(destination, packed, stream, || Ok(stream.synchronize()?)) }
    }

    /// As [`upload`](Self::upload), but returns at once if `packed` is pinned, which may be dropped
    /// meanwhile. After an error, nothing is in flight.
    ///
    /// # Safety
    /// The destination must stay allocated until the stream has run the upload, and the context
    /// must outlive `packed`.
    pub unsafe fn enqueue(
        &mut self,
        destination: &mut impl DeviceMemory,
        packed: &Packed,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let _entered = self.engine.enter(stream)?;
        // SAFETY: passed on from the caller.
        unsafe {
            let done = Event::new(true)?;
            let mark = || Ok(done.record(stream).map(|()| packed.keep_until(done))?);
            self.send(destination, packed, stream, mark)
        }
    }

    /// `finish` must keep `packed` alive until the stream's work is done.
    unsafe fn send(
        &mut self,
        destination: &impl DeviceMemory,
        packed: &Packed,
        stream: StreamRef<'_>,
        finish: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let to = check_room(destination, packed.size)?;
        self.engine.check_device([(to, packed.size)].into_iter())?;
        // SAFETY: passed on from the caller.
        let sent = unsafe { self.send_parts(to, packed, stream) }.and_then(|()| finish());
        sent.inspect_err(|_| _ = [self.copy_stream.handle(), stream].map(StreamRef::synchronize))
    }

    unsafe fn send_parts(
        &mut self,
        to: DevicePtr,
        packed: &Packed,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let (engine, copy_stream) = (self.engine, self.copy_stream.handle());
        // SAFETY: each destination below has room, and the caller keeps the source alive.
        let copy = |device, from: &[u8], stream| unsafe {
            let (host, len) = (from.as_ptr().cast_mut(), from.len());
            if packed.is_pinned() {
                let (direction, waiting) = (Direction::Upload, Waiting::Allowed);
                return Ok(Transfer { direction, host, device, len, stream, waiting }.enqueue()?);
            }
            let place = &mut RawDeviceMemory::new(device, len);
            engine.enqueue_uploads(&[Upload::new(place, Source::slice(from))?], stream)
        };
        for part in packed.parts() {
            let to = to + part.unpacked.start as u64;
            if part.is_raw() {
                copy(to, part.stored, stream)?;
                continue;
            }
            self.next_slot = (self.next_slot + 1) % SLOTS;
            let slot = match &mut self.slots[self.next_slot] {
                Some(slot) => slot,
                none => none.insert(Slot::new(self.context)?),
            };
            copy_stream.wait_for(&slot.emptied)?;
            copy(slot.memory.ptr(), part.stored, copy_stream)?;
            slot.filled.record(copy_stream)?;
            stream.wait_for(&slot.filled)?;
            let (len, width) = (part.unpacked.len() as u32, packed.element.width as u32);
            let chunk = Chunk {
                packed: slot.memory.ptr(),
                to,
                len,
                width,
                rotation: packed.element.rotation,
            };
            // SAFETY: we packed the chunk, and its slot is not refilled until the kernel has run.
            unsafe { unpack::enqueue(chunk, stream) }?;
            slot.emptied.record(stream)?;
        }
        Ok(())
    }
}

impl<'c> Slot<'c> {
    fn new(context: &'c PrimaryContext) -> Result<Self> {
        // SAFETY: the context is current, and the slot borrows it.
        let (filled, emptied) = unsafe { (Event::new(false)?, Event::new(false)?) };
        Ok(Self { memory: DeviceBuffer::new(context, CHUNK)?, filled, emptied })
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let _relaxed = RelaxedCapture::enter();
        let _ = self.emptied.synchronize();
    }
}
