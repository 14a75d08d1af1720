//! Takes a copy from its checks to its last byte.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use busway_cuda::{
    Context, ContextGuard, Device, Error, Event, PrimaryContext, RelaxedCapture, Result, StreamRef,
};
use bytemuck::{NoUninit, Pod};

use crate::{
    Admitted, Bypass, DeviceMemory, Direction, KIB, Transfer, Waiting, Workers,
    batch::Tray,
    pages, plan,
    ring::{Rank, Ring, Usage},
    staging::{self, Cargo, Landing, Prefault},
    workers::Crew,
};

/// Copies that can be staged at a time, each through its own ring.
const RINGS: usize = 4;

/// After this many failures to pin memory, the platform is taken not to allow it.
const MAX_PIN_FAILURES: usize = 16;

/// The way that a copy went.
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
    gpus: usize,
    /// `None` for a GPU that needs no staging.
    pub(crate) workers: Option<&'static Workers>,
    rings: [Mutex<Option<Ring>>; RINGS],
    pub(crate) tray: Mutex<Option<Tray>>,
    pin_failures: AtomicUsize,
    /// The last field, so that the others are dropped while the context is alive.
    pub(crate) retained: Option<Arc<PrimaryContext>>,
}

impl Engine {
    /// An engine for a GPU's primary context, which it keeps alive.
    pub fn new(context: Context) -> Result<Self> {
        let retained = Some(Arc::new(PrimaryContext::matching(context)?));
        // SAFETY: the engine and each `Packed` that it makes hold the context.
        Ok(Self { retained, ..unsafe { Self::borrowing(context) }? })
    }

    /// An engine for any context, such as one from `cuCtxCreate`, which it does not keep alive.
    ///
    /// # Safety
    /// The context must be alive during each call, and outlive each [`Packed`](crate::Packed) made
    /// with the engine.
    pub unsafe fn borrowing(context: Context) -> Result<Self> {
        let device = context.device()?;
        Ok(Self {
            context,
            device,
            gpus: Device::count()?,
            workers: (!device.shares_host_memory()?).then(|| Workers::near(device)),
            rings: Default::default(),
            tray: Mutex::default(),
            pin_failures: AtomicUsize::new(0),
            retained: None,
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
        // Even after an error, as part of a staged attempt may be on the stream.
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
        let workers = self.workers()?;
        if copy.context() != self.context {
            return Err(Bypass::OtherContext);
        }
        let mut started = Instant::now();
        let is_fresh = copy.direction == Direction::Download && pages::is_fresh(copy.host_range());
        plan::check_gain(copy.len, workers.threads(), is_fresh)?;
        let wait_limit = plan::wait_limit(copy);
        let may_wait = wait_limit != Some(Duration::ZERO);
        if may_wait {
            // Workers take longer to wake than the calls below take.
            workers.wake(copy.len / (256 * KIB));
        }

        let _relaxed = RelaxedCapture::enter()?;
        // An event also covers the work on other streams that this one is implicitly ordered after.
        let sleeps = self.context.sleeps_while_waiting()?;
        // SAFETY: the program keeps its context alive while it copies.
        let marker = unsafe { Event::new(sleeps) }?;
        marker.record(copy.stream)?;
        let is_busy = !marker.is_complete()?;
        if is_busy && !may_wait {
            return Err(Bypass::StreamBusy);
        }
        if is_fresh {
            // SAFETY: the caller vouches for the range.
            unsafe { pages::prefer_huge(copy.host_range()) };
        }
        let mut prefault = Prefault::new(workers, copy.host_range(), is_fresh);
        if is_busy {
            staging::wait_for_earlier_work(&marker, &mut prefault, wait_limit, sleeps)?;
            started = Instant::now();
        }

        // SAFETY: passed on from the caller.
        unsafe { self.carry(&**copy, workers, marker, prefault) }?;
        Ok(started.elapsed())
    }

    /// As [`stage`](Self::stage), for a batch whose ranges have been checked.
    pub(crate) unsafe fn carry_batch(&self, batch: &impl Cargo) -> std::result::Result<(), Bypass> {
        let workers = self.workers()?;
        workers.wake(batch.len() / (256 * KIB));
        let _relaxed = RelaxedCapture::enter()?;
        // SAFETY: the context outlives the engine's use.
        let marker = unsafe { Event::new(self.context.sleeps_while_waiting()?) }?;
        let can_chain = || {
            self.rings[0].try_lock().is_ok_and(|mut ring| {
                ring.as_mut().is_some_and(|ring| !ring.is_idle() && ring.can_chain(batch))
            })
        };
        if !batch.is_chained() || (batch.len() > plan::SMALL_RING && !can_chain()) {
            // It has to wait anyway, and an earlier batch then lets go of the large ring.
            marker.record(batch.stream())?;
            marker.synchronize()?;
        }
        // SAFETY: passed on from the caller.
        unsafe { self.carry(batch, workers, marker, Prefault::none(batch.len())) }
    }

    fn workers(&self) -> std::result::Result<&'static Workers, Bypass> {
        let workers = self.workers.ok_or(Bypass::SharedMemory)?;
        let may_pin = self.pin_failures.load(Relaxed) < MAX_PIN_FAILURES;
        may_pin.then_some(workers).ok_or(Bypass::Failure)
    }

    unsafe fn carry(
        &self,
        cargo: &impl Cargo,
        workers: &Workers,
        marker: Event,
        mut prefault: Prefault<'_>,
    ) -> std::result::Result<(), Bypass> {
        let mut slot = self.free_ring(cargo, workers)?;
        let ring = slot.as_mut().ok_or(Bypass::EngineBusy)?;
        ring.pin_for(cargo, workers)
            .inspect_err(|_| _ = self.pin_failures.fetch_add(1, Relaxed))?;
        let crew = Crew::hire(workers).ok_or(Bypass::EngineBusy)?;
        ring.usage = Usage::Unknown;
        let mut flights = ring.trail.take().map(|trail| trail.1).unwrap_or_default();
        flights.advance();
        // SAFETY: the ring is ours, pinned and idle but for the flights; the caller vouches for the ranges.
        let result = unsafe {
            match cargo.direction() {
                Direction::Upload => staging::upload(cargo, ring, &mut flights, crew),
                Direction::Download => {
                    staging::download(cargo, ring, crew, &mut prefault).map(|()| Landing::Complete)
                }
            }
        };
        if result == Ok(Landing::Complete) {
            ring.usage = Usage::Idle;
        } else if marker.record(cargo.stream()).is_ok() {
            ring.usage = Usage::Until(marker);
            let stream = cargo.stream().as_raw() as usize;
            ring.trail = (result.is_ok() && cargo.is_chained()).then_some((stream, flights));
        }
        result.map(drop)
    }

    /// Whether the driver holds memory of ours. While it does, dropping the engine waits for the GPU.
    pub fn holds_pinned_memory(&self) -> bool {
        /// A slot that is in use counts.
        fn holds<T>(slot: &Mutex<Option<T>>, is_registered: fn(&T) -> bool) -> bool {
            slot.try_lock().map_or(true, |held| held.as_ref().is_some_and(is_registered))
        }
        self.rings.iter().any(|slot| holds(slot, Ring::is_registered))
            || holds(&self.tray, Tray::is_registered)
    }

    /// Never waits: a ring's holder can be stalled by another thread's work on its stream.
    fn free_ring(
        &self,
        cargo: &impl Cargo,
        workers: &Workers,
    ) -> std::result::Result<MutexGuard<'_, Option<Ring>>, Bypass> {
        for (index, slot) in self.rings.iter().enumerate() {
            let Ok(mut slot) = slot.try_lock() else { continue };
            if slot.is_none() {
                let rank = if index == 0 { Rank::First } else { Rank::Extra };
                *slot = Some(Ring::new(self.context, workers, rank, self.gpus)?);
            }
            if slot.as_mut().is_some_and(|ring| ring.is_idle() || ring.can_chain(cargo)) {
                return Ok(slot);
            }
        }
        Err(Bypass::EngineBusy)
    }
}
