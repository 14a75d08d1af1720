//! A context's rings and workers, and the steps of a staged copy.

use std::{
    mem,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use busway_cuda::{Context, Device, Event, RelaxedCapture};
use busway_host::{
    faults::{self, Access, check_access},
    pages,
    workers::{JobQueue, Workers},
};

use super::{
    budget::RingKind,
    copy::StagedCopy,
    download::download,
    prefault::Prefault,
    ring::{Ring, Usage, chain_key},
    upload::{Progress, upload},
    wait::wait_for_earlier_work,
};
use crate::{Admitted, Bypass, Direction, plan};

/// Copies that can be staged at a time, each through its own ring.
const RINGS: usize = 4;

/// After this many failures to pin memory, the platform is assumed not to allow it.
const MAX_PIN_FAILURES: usize = 16;

pub struct Stager {
    context: Context,
    gpus: usize,
    /// `None` for a GPU that needs no staging.
    workers: Option<&'static Workers>,
    rings: [Mutex<Option<Ring>>; RINGS],
    pin_failures: AtomicUsize,
}

impl Stager {
    pub fn new(context: Context, workers: Option<&'static Workers>) -> busway_cuda::Result<Self> {
        Ok(Self {
            context,
            gpus: Device::count()?,
            workers,
            rings: Default::default(),
            pin_failures: AtomicUsize::new(0),
        })
    }

    pub fn pool(&self) -> Option<&'static Workers> {
        self.workers
    }

    /// As [`Engine::stage`](crate::Engine::stage).
    pub unsafe fn stage(&self, copy: &Admitted<'_>) -> Result<Duration, Bypass> {
        let workers = self.workers()?;
        if copy.context() != self.context {
            return Err(Bypass::OtherContext);
        }
        let mut started = Instant::now();
        // Faulting in the gaps between rows would waste memory.
        let is_fresh = copy.direction == Direction::Download
            && copy.host_range().len() == copy.len
            && pages::is_fresh(copy.host_range());
        plan::check_gain(copy.len, workers.threads(), is_fresh, copy.is_in_run)?;
        if copy.checks_faults
            && copy.host_range().len() / plan::MAX_CHECKED_SPAN > copy.len
            && faults::is_needed()
        {
            return Err(Bypass::Small);
        }
        let wait_limit = copy.wait_limit();
        // Like the driver's own buffers, the ring takes such a copy whatever its stream is doing.
        let is_chained = copy.is_chained();
        let may_wait = wait_limit != Some(Duration::ZERO);
        let stay_awake = || workers.keep_awake(plan::RUN_WORKERS, plan::RUN_GAP);
        // Workers take longer to wake than the calls below take.
        if copy.is_in_run {
            stay_awake();
        }
        if may_wait {
            workers.wake(plan::workers_for(copy.len));
        }

        let _relaxed = RelaxedCapture::enter()?;
        // An event also covers the work on other streams that this one is implicitly ordered after.
        let sleeps = !is_chained && self.context.sleeps_while_waiting()?;
        // SAFETY: the program keeps its context alive while it copies.
        let marker = (!is_chained).then(|| unsafe { Event::new(sleeps) }).transpose()?;
        let is_busy = match &marker {
            Some(marker) => !marker.record(copy.stream).and_then(|()| marker.is_complete())?,
            None => false,
        };
        if is_busy && !may_wait {
            return Err(Bypass::StreamBusy);
        }
        // Coming after the wake-up, this check takes place while the workers are still waking.
        if copy.checks_faults {
            let access =
                if copy.direction == Direction::Upload { Access::Read } else { Access::Write };
            check_access([(copy.host_range(), access)], workers)?;
        }
        if is_fresh {
            // SAFETY: the caller guarantees the range.
            unsafe { pages::prefer_huge(copy.host_range()) };
        }
        let mut prefault = Prefault::new(workers, copy.host_range(), is_fresh);
        if let Some(marker) = marker.as_ref().filter(|_| is_busy) {
            wait_for_earlier_work(marker, &mut prefault, wait_limit, sleeps)?;
            started = Instant::now();
        }

        // SAFETY: passed on from the caller.
        unsafe { self.run_staged(copy, workers, marker, prefault) }?;
        if copy.is_in_run {
            stay_awake();
        }
        Ok(started.elapsed())
    }

    /// As [`stage`](Self::stage), for a batch whose ranges have been checked.
    pub unsafe fn stage_batch(&self, batch: &impl StagedCopy) -> Result<Duration, Bypass> {
        let workers = self.workers()?;
        workers.wake(plan::workers_for(batch.len()));
        let _relaxed = RelaxedCapture::enter()?;
        // SAFETY: the context outlives the engine's use.
        let marker = unsafe { Event::new(self.context.sleeps_while_waiting()?) }?;
        let can_chain = || {
            self.rings[0].try_lock().is_ok_and(|mut ring| {
                ring.as_mut().is_some_and(|ring| !ring.is_idle() && ring.can_chain(batch))
            })
        };
        if !batch.is_chained() || (batch.len() > plan::SMALL_RING && !can_chain()) {
            // This batch must wait anyway, and after the wait the large ring is free again.
            marker.record(batch.stream())?;
            marker.synchronize()?;
        }
        let started = Instant::now();
        // SAFETY: passed on from the caller.
        unsafe { self.run_staged(batch, workers, Some(marker), Prefault::none(batch.len())) }?;
        Ok(started.elapsed())
    }

    fn workers(&self) -> Result<&'static Workers, Bypass> {
        let workers = self.workers.ok_or(Bypass::SharedMemory)?;
        let may_pin = self.pin_failures.load(Relaxed) < MAX_PIN_FAILURES;
        may_pin.then_some(workers).ok_or(Bypass::Failure)
    }

    unsafe fn run_staged(
        &self,
        copy: &impl StagedCopy,
        workers: &Workers,
        marker: Option<Event>,
        mut prefault: Prefault<'_>,
    ) -> Result<(), Bypass> {
        let mut slot = self.free_ring(copy, workers)?;
        let ring = slot.as_mut().ok_or(Bypass::EngineBusy)?;
        ring.pin_for(copy, workers).inspect_err(|_| _ = self.pin_failures.fetch_add(1, Relaxed))?;
        let jobs = JobQueue::acquire(workers).ok_or(Bypass::EngineBusy)?;
        let mut dmas = ring.pending.take().map(|pending| pending.1).unwrap_or_default();
        match mem::replace(&mut ring.usage, Usage::Unknown) {
            Usage::Idle => dmas.restart(),
            _ => dmas.advance(),
        }
        // SAFETY: the ring is ours, pinned and idle apart from `dmas`; the caller guarantees the ranges.
        let result = unsafe {
            match copy.direction() {
                Direction::Upload => upload(copy, ring, &mut dmas, jobs),
                Direction::Download => {
                    download(copy, ring, jobs, &mut prefault).map(|()| Progress::Complete)
                }
            }
        };
        if result == Ok(Progress::Complete) {
            ring.usage = Usage::Idle;
        } else if result.is_ok() && copy.is_chained() {
            ring.usage = Usage::Chained;
            ring.pending = Some((chain_key(copy.stream()), dmas));
        } else {
            // SAFETY: the context is alive while it copies.
            let marker = marker.map_or_else(|| unsafe { Event::new(false) }, Ok);
            if let Ok(marker) = marker.and_then(|it| it.record(copy.stream()).map(|()| it)) {
                ring.usage = Usage::Until(marker);
            }
        }
        result.map(drop)
    }

    /// A ring that is in use counts as pinned.
    pub fn holds_pinned_memory(&self) -> bool {
        let is_pinned =
            |ring: MutexGuard<'_, Option<Ring>>| ring.as_ref().is_some_and(Ring::is_pinned);
        self.rings.iter().any(|slot| slot.try_lock().map_or(true, is_pinned))
    }

    /// It never waits, because a ring's holder can be stalled by another thread's work on its stream.
    fn free_ring(
        &self,
        copy: &impl StagedCopy,
        workers: &Workers,
    ) -> Result<MutexGuard<'_, Option<Ring>>, Bypass> {
        for (index, slot) in self.rings.iter().enumerate() {
            let Ok(mut slot) = slot.try_lock() else { continue };
            if slot.is_none() {
                let kind = if index == 0 { RingKind::First } else { RingKind::Extra };
                *slot = Some(Ring::new(self.context, workers, kind, self.gpus)?);
            }
            if slot.as_mut().is_some_and(|ring| ring.is_idle() || ring.can_chain(copy)) {
                return Ok(slot);
            }
        }
        Err(Bypass::EngineBusy)
    }
}
