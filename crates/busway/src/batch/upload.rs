//! Batches of host-to-device (H2D) copies.

use busway_cuda::{DevicePtr, MemoryKind, PointerInfo, StreamRef};
use busway_host::stores::Stores;

use super::{
    checks::check_room,
    layout::{BatchLayout, Part},
};
use crate::{DeviceMemory, Direction, Engine, Result, Source, Transfer, Waiting, plan};

/// One part of a batch for [`Engine::upload_all`].
#[derive(Debug)]
pub struct Upload<'a> {
    pub(super) device: DevicePtr,
    pub(super) source: Source<'a>,
}

impl<'a> Upload<'a> {
    /// An upload to the start of `destination`, which must be large enough.
    pub fn new(destination: &'a mut impl DeviceMemory, source: Source<'a>) -> Result<Self> {
        Ok(Self { device: check_room(destination, source.size())?, source })
    }

    fn is_pinned(&self) -> bool {
        let is_pageable = |info: PointerInfo| info.kind == MemoryKind::Pageable;
        self.source
            .address()
            .is_some_and(|start| !PointerInfo::of(start as u64).is_ok_and(is_pageable))
    }

    /// Whether a DMA can read all of it in place.
    fn is_wholly_pinned(&self) -> bool {
        self.source.contiguous().is_some_and(|start| {
            let holds_it =
                |info: PointerInfo| info.allocation.end >= start as u64 + self.size() as u64;
            PointerInfo::of(start as u64).is_ok_and(holds_it)
        })
    }
}

impl Part for Upload<'_> {
    const DIRECTION: Direction = Direction::Upload;

    fn device(&self) -> DevicePtr {
        self.device
    }

    fn size(&self) -> usize {
        self.source.size()
    }

    fn is_in_long_read(&self, batch_len: usize) -> bool {
        self.source.is_in_long_read(batch_len)
    }

    unsafe fn stage(
        &self,
        offset: usize,
        staged: *mut u8,
        len: usize,
        stores: Stores,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.source.read(offset, staged, len, stores) }
    }
}

impl Engine {
    /// Makes the uploads after the stream's earlier work, and returns when all have arrived. After
    /// an error, the destinations' contents are unspecified.
    ///
    /// ```no_run
    /// # use busway::{cuda::*, Dtype, Engine, Layout, Source, Upload};
    /// # let context = PrimaryContext::retain(Device::get(0)?)?;
    /// # let engine = Engine::new(*context)?;
    /// let (matrix, labels) = (vec![1f32; 1024 * 1024], vec![7i64; 1024]);
    /// // Every other column, as bfloat16.
    /// let columns = Layout::new(Dtype::F32, &[1024, 512], &[4096, 8])?;
    /// let narrow = columns.packed(Dtype::Bf16);
    ///
    /// let mut x = DeviceBuffer::new(&context, narrow.size())?;
    /// let mut y = DeviceBuffer::new(&context, 8 * labels.len())?;
    /// let batch = [
    ///     Upload::new(&mut x, Source::array(&matrix, 0, &columns, &narrow)?)?,
    ///     Upload::new(&mut y, Source::slice(&labels))?,
    /// ];
    /// engine.upload_all(&batch, StreamRef::LEGACY)?;
    /// # Ok::<(), busway::Error>(())
    /// ```
    pub fn upload_all(&self, uploads: &[Upload<'_>], stream: StreamRef<'_>) -> Result<()> {
        let _entered = self.enter(stream)?;
        // SAFETY: the destinations are borrowed until the wait has ended.
        unsafe { self.enqueue_uploads(uploads, stream) }?;
        Ok(stream.synchronize()?)
    }

    /// As [`upload_all`](Self::upload_all), but returns once the sources have been read, so that
    /// the link stays busy from one call to the next. A batch of up to 8 MiB does not wait for the
    /// stream. After an error, nothing is in flight.
    ///
    /// # Safety
    /// The destinations must stay allocated until the stream has run the batch.
    pub unsafe fn enqueue_uploads(
        &self,
        uploads: &[Upload<'_>],
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let _entered = self.enter(stream)?;
        self.check_device(uploads.iter().map(|part| (part.device, part.size())))?;
        let (pinned, others): (Vec<_>, Vec<_>) = uploads
            .iter()
            .partition(|part| part.size() >= Transfer::MIN_LEN && part.is_wholly_pinned());
        // The stream's earlier work may be filling a pinned source that the host is about to read.
        if (others.len() > 1 || others.iter().any(|part| part.source.contiguous().is_none()))
            && !stream.is_idle()?
            && others.iter().any(|part| part.is_pinned())
        {
            stream.synchronize()?;
        }
        // SAFETY: passed on from the caller; we wait below for any source that is still being read.
        let is_reading = unsafe {
            let send_pinned =
                || pinned.iter().try_for_each(|part| self.send_directly(part, stream));
            (|| {
                let is_reading = self.send(BatchLayout::new(others, stream), stream)?;
                send_pinned().map(|()| is_reading || !pinned.is_empty())
            })()
        };
        let waited = if matches!(is_reading, Ok(false)) { Ok(()) } else { stream.synchronize() };
        is_reading.and(Ok(waited?))
    }

    /// Says whether the GPU may still be reading a source.
    unsafe fn send(
        &self,
        mut layout: BatchLayout<'_, Upload<'_>>,
        stream: StreamRef<'_>,
    ) -> Result<bool> {
        // SAFETY: passed on from the caller.
        if layout.gains() && unsafe { layout.stage(self) }.is_ok() {
            return layout.take_failure().map(|()| false);
        }
        layout.parts().try_fold(self.shares_host_memory, |is_reading, part| {
            // SAFETY: passed on from the caller.
            unsafe { self.send_directly(part, stream) }?;
            Ok(is_reading || part.is_pinned())
        })
    }

    /// Copies through the driver, which has read pageable memory when it returns, unless the GPU shares it.
    unsafe fn send_directly(&self, part: &Upload<'_>, stream: StreamRef<'_>) -> Result<()> {
        let send = |host: *const u8, offset: usize, len| {
            let (direction, waiting) = (Direction::Upload, Waiting::Allowed);
            let (host, device) = (host.cast_mut(), part.device + offset as u64);
            // SAFETY: passed on from the caller.
            unsafe { Transfer { direction, host, device, len, stream, waiting }.enqueue() }
        };
        if let Some(start) = part.source.contiguous() {
            return Ok(send(start, 0, part.size())?);
        }
        let mut chunk = vec![0; part.size().min(plan::CHUNK)];
        for offset in (0..part.size()).step_by(plan::CHUNK) {
            let len = chunk.len().min(part.size() - offset);
            // SAFETY: the chunk has room, and holds whole elements.
            unsafe { part.source.read(offset, chunk.as_mut_ptr(), len, Stores::Cached) }?;
            send(chunk.as_ptr(), offset, len)?;
            if self.shares_host_memory {
                stream.synchronize()?;
            }
        }
        Ok(())
    }
}
