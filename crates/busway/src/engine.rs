//! The public entry point: picks a route for each copy, and falls back on the driver.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use busway_cuda::{
    Context, ContextGuard, Device, Error, PrimaryContext, RelaxedCapture, Result, StreamRef,
    dma_batch,
};
use busway_host::{
    NumaNode,
    workers::{Job, Workers},
};
use bytemuck::{NoUninit, Pod};

use crate::{
    Admitted, Bypass, DeviceMemory, Direction, Transfer, Waiting,
    shared::{Pool, Preloaded, RawBatch},
    small_downloads::SmallDownloadBuffer,
    staging::{StagedCopy, Stager},
};

/// Whether busway staged a copy, or left it to the driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Staged,
    Driver(Bypass),
}

/// Fast copies between pageable memory and one context's GPU. Any number of threads may share it.
///
/// It pins memory as copies need it, at most 128 MiB over all of a process's engines and 128 KiB more
/// for each. Dropping it unpins that memory, which waits for the GPU to finish its work.
pub struct Engine {
    pub(crate) context: Context,
    pub(crate) device: Device,
    pub(crate) node: Option<NumaNode>,
    /// Such a GPU needs no staging, and may read pageable memory after a call has returned.
    pub(crate) shares_host_memory: bool,
    /// Whether its DMAs can share a call to `cuMemcpyBatchAsync`.
    pub(crate) has_dma_batches: bool,
    backend: Backend,
    pub(crate) small_downloads: Mutex<Option<SmallDownloadBuffer>>,
    /// This is the last field, so that the others are dropped while the context is alive.
    pub(crate) retained: Option<Arc<PrimaryContext>>,
}

/// Whether the engine stages copies itself, or passes them to the preloaded library.
enum Backend {
    Own(Box<Stager>),
    Preloaded(Preloaded),
}

impl Engine {
    /// An engine for a GPU's primary context, which it keeps alive.
    pub fn new(context: Context) -> Result<Self> {
        let retained = Arc::new(PrimaryContext::matching(context)?);
        Self::with(context, Some(retained), None)
    }

    /// As [`new`](Self::new). Under `busway run`, it uses the preloaded library's rings and threads,
    /// so that the process has one set of each. It is for busway's Python module.
    #[doc(hidden)]
    pub fn of_process(context: Context) -> Result<Self> {
        let retained = Arc::new(PrimaryContext::matching(context)?);
        Self::with(context, Some(retained), Preloaded::find())
    }

    /// An engine for any context, such as one from `cuCtxCreate`, which it does not keep alive.
    ///
    /// # Safety
    /// The context must be alive during each call, and outlive each [`Packed`](crate::Packed) made
    /// with the engine.
    pub unsafe fn borrowing(context: Context) -> Result<Self> {
        Self::with(context, None, None)
    }

    fn with(
        context: Context,
        retained: Option<Arc<PrimaryContext>>,
        preloaded: Option<Preloaded>,
    ) -> Result<Self> {
        let device = context.device()?;
        let shares_host_memory = device.shares_host_memory()?;
        let backend = match preloaded {
            Some(preloaded) => Backend::Preloaded(preloaded),
            None => {
                let workers = (!shares_host_memory).then(|| Workers::near(device));
                Backend::Own(Box::new(Stager::new(context, workers)?))
            }
        };
        Ok(Self {
            context,
            device,
            node: NumaNode::near(device),
            shares_host_memory,
            has_dma_batches: dma_batch::is_supported(device)?,
            backend,
            small_downloads: Mutex::default(),
            retained,
        })
    }

    /// Copies `source` to the start of `destination` after the stream's earlier work, and returns
    /// when it is there.
    ///
    /// # Panics
    /// If `source` is longer than `destination`.
    pub fn upload<T: NoUninit>(
        &self,
        destination: &mut impl DeviceMemory,
        source: &[T],
        stream: StreamRef<'_>,
    ) -> Result<Route> {
        let source = bytemuck::cast_slice(source);
        // SAFETY: both buffers are borrowed until the copy is done, and an upload only reads `source`.
        unsafe { self.copy_slice(Direction::Upload, &raw const *source, destination, stream) }
    }

    /// Fills `destination` from the start of `source` after the stream's earlier work, and returns
    /// when it is full.
    ///
    /// # Panics
    /// If `destination` is longer than `source`.
    pub fn download<T: Pod>(
        &self,
        destination: &mut [T],
        source: &impl DeviceMemory,
        stream: StreamRef<'_>,
    ) -> Result<Route> {
        let destination = bytemuck::cast_slice_mut(destination);
        // SAFETY: both buffers are borrowed until the copy is done.
        unsafe { self.copy_slice(Direction::Download, &raw mut *destination, source, stream) }
    }

    unsafe fn copy_slice(
        &self,
        direction: Direction,
        host: *const [u8],
        device: &impl DeviceMemory,
        stream: StreamRef<'_>,
    ) -> Result<Route> {
        let len = host.len();
        assert!(
            len <= device.size(),
            "{len} bytes do not fit a device buffer of {}",
            device.size()
        );
        let (host, device) = (host.cast_mut().cast(), device.address());
        // SAFETY: passed on from the caller.
        unsafe {
            self.copy(Transfer { direction, host, device, len, stream, waiting: Waiting::Allowed })
        }
    }

    /// Makes a copy by the faster route, and returns when it is complete.
    ///
    /// # Safety
    /// Both ranges must be valid, with nothing else using the destination.
    pub unsafe fn copy(&self, transfer: Transfer<'_>) -> Result<Route> {
        let transfer = Transfer { waiting: Waiting::Allowed, ..transfer };
        let _entered = self.enter(transfer.stream)?;
        // SAFETY: passed on from the caller.
        let Err(reason) = transfer.admit().and_then(|copy| unsafe { self.stage(&copy) }) else {
            return Ok(Route::Staged);
        };
        // SAFETY: passed on from the caller; we wait below.
        let enqueued = unsafe { transfer.enqueue() };
        // This waits after an error too, since part of a staged attempt may be on the stream.
        enqueued.and(transfer.stream.synchronize())?;
        Ok(Route::Driver(reason))
    }

    /// Readies this thread for work on `stream` that leaves every graph capture intact. A capturing
    /// stream is refused: the graph would keep addresses that are borrowed only for the call.
    pub(crate) fn enter(&self, stream: StreamRef<'_>) -> Result<(RelaxedCapture, ContextGuard)> {
        let current = self.context.enter()?;
        if stream.is_capturing()? {
            return Err(Error::Capturing);
        }
        Ok((RelaxedCapture::enter()?, current))
    }

    /// Stages a copy, and returns the time it took once its stream was free. The copy is complete,
    /// or if it may not wait, at least on its stream. After an `Err`, part of the destination may be
    /// written, and the whole copy must go to the driver.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy). The context that admitted the copy must still be current.
    pub unsafe fn stage(&self, copy: &Admitted<'_>) -> std::result::Result<Duration, Bypass> {
        // SAFETY: passed on from the caller.
        unsafe {
            match &self.backend {
                Backend::Own(stager) => stager.stage(copy),
                Backend::Preloaded(preloaded) => preloaded.stage(copy),
            }
        }
    }

    /// As [`stage`](Self::stage), for a batch whose ranges have been checked.
    pub(crate) unsafe fn stage_batch(
        &self,
        batch: &(impl StagedCopy + Job),
    ) -> std::result::Result<(), Bypass> {
        // SAFETY: passed on from the caller.
        unsafe {
            match &self.backend {
                Backend::Own(stager) => stager.stage_batch(batch).map(drop),
                Backend::Preloaded(preloaded) => preloaded.stage_batch(batch),
            }
        }
    }

    /// As [`stage`](Self::stage), for a batch that the Python module passed to the preloaded library.
    ///
    /// # Safety
    /// The batch must be one that the module passed, and this engine's context must be current.
    #[doc(hidden)]
    pub unsafe fn stage_for_module(
        &self,
        batch: &RawBatch,
    ) -> std::result::Result<Duration, Bypass> {
        let Backend::Own(stager) = &self.backend else { return Err(Bypass::Failure) };
        // SAFETY: passed on from the caller.
        unsafe { stager.stage_batch(batch) }
    }

    /// The threads for work on host memory alone, such as packing.
    pub(crate) fn pool(&self) -> Pool {
        match &self.backend {
            Backend::Own(stager) => {
                Pool::Own(stager.pool().unwrap_or_else(|| Workers::near(self.device)))
            }
            Backend::Preloaded(preloaded) => preloaded.pool(self.device),
        }
    }

    /// Whether the driver holds memory of ours. While it does, dropping the engine waits for the GPU.
    pub fn holds_pinned_memory(&self) -> bool {
        let small = self.small_downloads.try_lock();
        matches!(&self.backend, Backend::Own(stager) if stager.holds_pinned_memory())
            || small
                .map_or(true, |small| small.as_ref().is_some_and(SmallDownloadBuffer::is_pinned))
    }
}
