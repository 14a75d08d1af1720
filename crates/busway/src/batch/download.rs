//! Batches of device-to-host (D2H) copies.

use std::marker::PhantomData;

use busway_cuda::{DevicePtr, StreamRef};
use busway_host::{
    stores::{self, Stores},
    workers::ParallelFor,
};
use busway_tensors::Layout;

use super::{
    checks::check_room,
    layout::{BatchLayout, Part},
    upload::Upload,
};
use crate::{
    DeviceMemory, Direction, Engine, Result, Source, Transfer, Waiting, plan,
    small_downloads::SmallDownloadBuffer, staging::StagedCopy,
};
use bytemuck::Pod;

/// One part of a batch for [`Engine::download_all`].
#[derive(Debug)]
pub struct Download<'a> {
    /// Where the bytes are copied to: the destination, or the bounce buffer.
    host: *mut u8,
    device: DevicePtr,
    size: usize,
    bounce: Option<Box<BounceBuffer>>,
    borrowed: PhantomData<&'a mut [u8]>,
}

/// An array that must be gathered or narrowed is downloaded unchanged, and then converted on the host.
#[derive(Debug)]
struct BounceBuffer {
    _buffer: Vec<u8>,
    /// Reads the buffer as an upload would, with `destination` in place of a ring.
    part: Upload<'static>,
    destination: *mut u8,
}

// SAFETY: the destination is borrowed exclusively, and threads write to separate pieces of it.
unsafe impl Send for Download<'_> {}
// SAFETY: as above. Only `download_all` writes, and it takes the batch exclusively.
unsafe impl Sync for Download<'_> {}

impl<'a> Download<'a> {
    /// Fills `destination` from the start of `source`, which must be large enough.
    pub fn new<T: Pod>(destination: &'a mut [T], source: &'a impl DeviceMemory) -> Result<Self> {
        let (host, size) = (destination.as_mut_ptr().cast(), size_of_val(destination));
        let device = check_room(source, size)?;
        Ok(Self { host, device, size, bounce: None, borrowed: PhantomData })
    }

    /// An array with the layout `from` on the GPU, to a [packed](Layout::packed) one of the same
    /// shape, which may have a narrower type. Gaps in `from` are copied too.
    ///
    /// # Safety
    /// Both addresses must be those of an array's first element. Both arrays must be valid for
    /// `'a`, with nothing else using the destination.
    pub unsafe fn from_raw(
        destination: *mut u8,
        to: &Layout,
        source: DevicePtr,
        from: &Layout,
    ) -> Result<Self> {
        let extent = from.extent();
        let (device, size) = (source.wrapping_add_signed(extent.start as i64), extent.len());
        // SAFETY: it is never read.
        if unsafe { Source::from_raw(destination, from, to) }?.contiguous().is_some() {
            return Ok(Self {
                host: destination,
                device,
                size,
                bounce: None,
                borrowed: PhantomData,
            });
        }
        let mut buffer = Vec::<u8>::new();
        buffer.try_reserve_exact(size).map_err(|_| crate::Error::HostMemory(size))?;
        let host = buffer.as_mut_ptr();
        // SAFETY: the buffer lives beside the source, and holds the whole extent before that is read.
        let source = unsafe { Source::from_raw(host.offset(-extent.start), from, to) }?;
        let bounce = Some(Box::new(BounceBuffer {
            _buffer: buffer,
            part: Upload { device: 0, source },
            destination,
        }));
        Ok(Self { host, device, size, bounce, borrowed: PhantomData })
    }

    fn transfer<'s>(&self, stream: StreamRef<'s>) -> Transfer<'s> {
        let (direction, waiting) = (Direction::Download, Waiting::Allowed);
        Transfer {
            direction,
            host: self.host,
            device: self.device,
            len: self.size,
            stream,
            waiting,
        }
    }
}

impl Part for Download<'_> {
    const DIRECTION: Direction = Direction::Download;

    fn device(&self) -> DevicePtr {
        self.device
    }

    fn size(&self) -> usize {
        self.size
    }

    unsafe fn stage(
        &self,
        offset: usize,
        staged: *mut u8,
        len: usize,
        stores: Stores,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { stores::copy(self.host.add(offset), staged, len, stores) };
        Ok(())
    }
}

impl Engine {
    /// Makes the downloads after the stream's earlier work, and returns when all have arrived.
    /// After an error, the destinations' contents are unspecified.
    pub fn download_all(
        &self,
        downloads: &mut [Download<'_>],
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let _entered = self.enter(stream)?;
        self.check_device(downloads.iter().map(|part| (part.device, part.size)))?;
        self.receive(downloads, stream)?;
        let mut bounced = downloads.iter().filter_map(|part| part.bounce.as_ref());
        // SAFETY: the part guarantees its destination, and its bytes have arrived.
        bounced.try_for_each(|bounce| unsafe { self.rearrange(&bounce.part, bounce.destination) })
    }

    /// Returns with nothing in flight.
    fn receive(
        &self,
        downloads: &[Download<'_>],
        stream: StreamRef<'_>,
    ) -> busway_cuda::Result<()> {
        let is_separate = |part: &&Download<'_>| part.size >= plan::SEPARATE_DOWNLOAD;
        let separate = || downloads.iter().filter(is_separate);
        let mut layout =
            BatchLayout::new(downloads.iter().filter(|part| !is_separate(part)), stream);
        if separate().next().is_none()
            && let Some(received) = self.receive_small(&layout)
        {
            return received;
        }
        // SAFETY: the parts borrow their ranges, and we wait for whatever was left to the driver.
        let mut start = || unsafe {
            if !layout.gains() || layout.stage(self).is_err() {
                layout.parts().try_for_each(|part| part.transfer(stream).enqueue())?;
            }
            separate().try_for_each(|part| self.copy(part.transfer(stream)).map(drop))
        };
        start().and(stream.synchronize())
    }

    /// `None` if they do not fit the small buffer, or it is in use.
    fn receive_small(
        &self,
        layout: &BatchLayout<'_, Download<'_>>,
    ) -> Option<busway_cuda::Result<()>> {
        if !(1..=plan::SMALL_DOWNLOADS).contains(&layout.len()) {
            return None;
        }
        let mut slot = self.small_downloads.try_lock().ok().filter(|_| !self.shares_host_memory)?;
        if slot.is_none() {
            *slot = SmallDownloadBuffer::new(self.context, self.node.as_ref());
        }
        let buffer = slot.as_mut()?;
        // SAFETY: the parts borrow their ranges, and fit.
        buffer.make_ready().then(|| unsafe { buffer.receive(layout) })
    }

    /// Gathers and narrows a bounce buffer's array into its destination.
    unsafe fn rearrange(&self, part: &Upload<'_>, to: *mut u8) -> Result<()> {
        let (len, mut job) = (part.size(), BatchLayout::new([part], StreamRef::LEGACY));
        // SAFETY: passed on from the caller.
        unsafe { self.pool().run_pieces(&job, to, len, plan::piece(len), Stores::Cached) };
        job.take_failure()
    }
}
