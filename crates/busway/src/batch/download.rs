//! A batch on its way down.

use std::marker::PhantomData;

use busway_cuda::{DevicePtr, StreamRef};
use bytemuck::Pod;

use super::{
    Tray, check_room,
    manifest::{Manifest, Part},
};
use crate::{
    DeviceMemory, Direction, Engine, Layout, Result, Source, Transfer, Upload, Waiting, plan,
    staging::Cargo,
    stores::{self, Stores},
    workers::{Crew, Job},
};

/// One part of a batch for [`Engine::download_all`].
#[derive(Debug)]
pub struct Download<'a> {
    /// Where the bytes land: the destination, or `detour`'s buffer.
    host: *mut u8,
    device: DevicePtr,
    size: usize,
    detour: Option<Box<Detour>>,
    borrowed: PhantomData<&'a mut [u8]>,
}

/// An array that must be gathered or narrowed comes down as it lies, and is then put in its place.
#[derive(Debug)]
struct Detour {
    _landed: Vec<u8>,
    /// Its ring is the destination.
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
        Ok(Self { host, device, size, detour: None, borrowed: PhantomData })
    }

    /// An array that lies on the GPU as `from` says, to a [packed](Layout::packed) one of the same
    /// shape, which may have a narrower type. Gaps in `from` cross the link too.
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
        if unsafe { Source::from_raw(destination, from, to) }?.as_is().is_some() {
            return Ok(Self {
                host: destination,
                device,
                size,
                detour: None,
                borrowed: PhantomData,
            });
        }
        let mut landed = Vec::<u8>::new();
        landed.try_reserve_exact(size).map_err(|_| crate::Error::HostMemory(size))?;
        let host = landed.as_mut_ptr();
        // SAFETY: the buffer lives beside the source, and holds the whole extent before that is read.
        let source = unsafe { Source::from_raw(host.offset(-extent.start), from, to) }?;
        let detour = Some(Box::new(Detour {
            _landed: landed,
            part: Upload { device: 0, source },
            destination,
        }));
        Ok(Self { host, device, size, detour, borrowed: PhantomData })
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
        let mut detours = downloads.iter().filter_map(|part| part.detour.as_ref());
        // SAFETY: the part vouches for its destination, and its bytes have landed.
        detours.try_for_each(|detour| unsafe { self.rearrange(&detour.part, detour.destination) })
    }

    /// Returns with nothing in flight.
    fn receive(
        &self,
        downloads: &[Download<'_>],
        stream: StreamRef<'_>,
    ) -> busway_cuda::Result<()> {
        let is_lone = |part: &&Download<'_>| part.size >= plan::LONE_DOWNLOAD;
        let lone = || downloads.iter().filter(is_lone);
        let manifest = Manifest::new(downloads.iter().filter(|part| !is_lone(part)), stream);
        if lone().next().is_none()
            && let Some(received) = self.receive_on_tray(&manifest)
        {
            return received;
        }
        // SAFETY: the parts borrow their ranges, and we wait for whatever was left to the driver.
        let start = || unsafe {
            if !manifest.gains() || self.carry_batch(&manifest).is_err() {
                manifest.parts().try_for_each(|part| part.transfer(stream).enqueue())?;
            }
            lone().try_for_each(|part| self.copy(part.transfer(stream)).map(drop))
        };
        start().and(stream.synchronize())
    }

    /// `None` if they do not fit the tray, or it cannot be had at once.
    fn receive_on_tray(
        &self,
        manifest: &Manifest<'_, Download<'_>>,
    ) -> Option<busway_cuda::Result<()>> {
        if !(1..=plan::TRAY).contains(&manifest.len()) {
            return None;
        }
        let (workers, mut slot) = (self.workers?, self.tray.try_lock().ok()?);
        if slot.is_none() {
            *slot = Tray::new(self.context, workers);
        }
        let tray = slot.as_mut()?;
        // SAFETY: the parts borrow their ranges, and fit.
        tray.make_ready().then(|| unsafe { tray.receive(manifest) })
    }

    unsafe fn rearrange(&self, part: &Upload<'_>, to: *mut u8) -> Result<()> {
        let (len, mut job) = (part.size(), Manifest::new([part], StreamRef::LEGACY));
        let task_at = |offset| {
            job.task(
                offset,
                to.wrapping_add(offset),
                plan::piece(len).min(len - offset),
                Stores::Cached,
            )
        };
        // SAFETY: passed on from the caller.
        unsafe {
            match self.workers.and_then(Crew::hire) {
                Some(crew) => crew.complete(len, task_at),
                None => job.run(0, to, len, Stores::Cached),
            }
        }
        job.take_failure()
    }
}
