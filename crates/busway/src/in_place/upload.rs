//! One upload from a pinned file.

use std::{
    cell::Cell,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use busway_cuda::{Context, Event, RelaxedCapture};
use busway_host::{MIB, mapped_file::MappedFile};

use super::{
    NotInPlace,
    pinned_file::{PinnedFile, chunk_range, chunks_of},
    sources::Sources,
};
use crate::{Admitted, Bypass, Transfer, Waiting, plan, staging::wait_for};

/// From this size, waiting for the DMA costs under 2% of its time.
const ALWAYS_WAITED_FROM: usize = 16 * MIB;

/// Only an upload that follows the last this closely gains from a lease.
const LEASE_GAP: Duration = Duration::from_micros(25);

/// How long a thread that has been uploading in place waits for another, which may be pinning.
const LOCK_WAIT: Duration = Duration::from_millis(2);

/// About as long as the driver's own call takes for a short upload.
fn driver_time(len: usize) -> Duration {
    Duration::from_nanos(len as u64 / 8)
}

thread_local! {
    static WAS_IN_PLACE: Cell<bool> = const { Cell::new(false) };
}

#[derive(Debug, Clone, Copy)]
pub struct Uploaded {
    /// The time in the call, without any wait for the program's other work.
    pub time: Duration,
    pub newly_pinned: usize,
}

/// After any of these, part of the destination may be written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Declined {
    /// The copy can be staged.
    NotAFile,
    /// So can this one.
    File(NotInPlace),
    /// The driver must make the copy.
    Driver(Bypass),
}

impl From<busway_cuda::Error> for Declined {
    fn from(_: busway_cuda::Error) -> Self {
        Self::Driver(Bypass::Failure)
    }
}

const BUSY: Declined = Declined::File(NotInPlace::Busy);

/// Uploads a pageable range straight from the page cache, if it is in a file that the program keeps
/// uploading from. `admit` is called only then.
///
/// # Safety
/// The copy that `admit` gives must be an upload of `range`, which the program has asked for.
pub unsafe fn upload<'s>(
    range: Range<usize>,
    admit: impl FnOnce() -> Result<Admitted<'s>, Bypass>,
) -> Result<Uploaded, Declined> {
    let lock_wait = if WAS_IN_PLACE.replace(false) { LOCK_WAIT } else { Duration::ZERO };
    let context = Context::current()?.ok_or(Declined::NotAFile)?;
    let mut sources = Sources::lock_within(lock_wait).ok_or(Declined::NotAFile)?;
    let index = sources.find(context, &range).ok_or(Declined::NotAFile)?;
    sources.record(index, &range).map_err(Declined::File)?;

    let started = Instant::now();
    let copy = admit().map_err(Declined::Driver)?;
    let _relaxed = RelaxedCapture::enter()?;
    let newly_pinned = sources.pin(index, &range).map_err(Declined::File)?;
    let pinned = sources.list[index].pinned.as_mut().ok_or(Declined::NotAFile)?;
    let upload = Upload::new(&copy, pinned, started)?;
    drop(sources);
    // SAFETY: passed on from the caller.
    let waited = unsafe { upload.run() }?;
    WAS_IN_PLACE.set(true);
    Ok(Uploaded { time: started.elapsed().saturating_sub(waited), newly_pinned })
}

/// What keeps the file from changing before the DMAs have read it.
#[derive(PartialEq, Eq)]
enum Protection {
    Lease,
    None,
}

struct Upload<'c> {
    copy: &'c Admitted<'c>,
    file: Arc<MappedFile>,
    /// It follows the stream's earlier work.
    marker: Event,
    /// It follows this upload's DMAs.
    done: Arc<Event>,
    /// An earlier upload's DMA that is still running on this stream.
    previous: Option<Arc<Event>>,
    follows_closely: bool,
    /// How long an upload that may not block still waits for its stream.
    brief_wait: Duration,
}

impl<'c> Upload<'c> {
    fn new(
        copy: &'c Admitted<'c>,
        pinned: &mut PinnedFile,
        now: Instant,
    ) -> Result<Self, Declined> {
        pinned.spare_events.extend(pinned.lease.collect());
        // SAFETY: the context is current, and `PinnedFile` forgets its events if that ends.
        let mut event =
            || pinned.spare_events.pop().map_or_else(|| unsafe { Event::new(false) }, Ok);
        let (marker, done) = (event()?, Arc::new(event()?));
        let should_wait = pinned.busy.should_wait();
        let brief_wait = if should_wait { driver_time(copy.len) } else { Duration::ZERO };
        Ok(Self {
            copy,
            file: pinned.file.clone(),
            marker,
            done,
            previous: pinned.lease.last_dma(copy.stream.as_raw() as usize),
            follows_closely: pinned.last_return.is_some_and(|last| now - last < LEASE_GAP),
            brief_wait,
        })
    }

    /// Returns how long it waited for the program's other work.
    unsafe fn run(self) -> Result<Duration, Declined> {
        // SAFETY: passed on from the caller.
        let result = unsafe { self.copy_and_check() };
        let Some(mut sources) = Sources::lock_within(LOCK_WAIT) else { return result };
        if result.is_err() {
            // The copy will be made again, so a writer need not wait for these DMAs.
            self.pinned(&mut sources).into_iter().for_each(|it| it.lease.withdraw(&self.done));
        }
        if result == Err(Declined::File(NotInPlace::Changed)) {
            sources.invalidate(&self.file);
        } else if let Some(pinned) = self.pinned(&mut sources) {
            pinned.busy.note(result == Err(BUSY));
            pinned.last_return = Some(Instant::now());
            let dmas = [self.previous, Some(self.done)].into_iter().flatten();
            pinned.spare_events.extend(dmas.filter_map(Arc::into_inner).chain([self.marker]));
        }
        result
    }

    fn pinned<'s>(&self, sources: &'s mut Sources) -> Option<&'s mut PinnedFile> {
        let index = sources.position(&self.file)?;
        sources.list[index].pinned.as_mut()
    }

    fn may_block(&self) -> bool {
        self.copy.wait_limit() != Some(Duration::ZERO)
    }

    /// The DMAs are queued behind a previous upload's without waiting for it, so that the link does not
    /// idle between the two. But the call returns only once nothing is ahead of them: behind the program's
    /// own work, they could hold up a writer for ever.
    unsafe fn copy_and_check(&self) -> Result<Duration, Declined> {
        self.marker.record(self.copy.stream)?;
        // Behind other work, the DMAs of an upload that may not block would be wasted.
        let waits_first = self.previous.is_none() && !self.may_block();
        let mut waited = if waits_first { self.wait_for_marker()? } else { Duration::ZERO };
        // SAFETY: passed on from the caller.
        unsafe { self.enqueue() }?;
        // The driver reads a short source at once, and a long one after the stream's earlier work.
        let early_check = self.copy.is_buffered().then(|| self.check_source()).transpose()?;
        if let Some(previous) = &self.previous {
            self.wait_for_dma(previous, ALWAYS_WAITED_FROM)?;
        }
        if !waits_first {
            waited = self.wait_for_marker()?;
        }
        if early_check.map_or_else(|| self.check_source(), Ok)? == Protection::None {
            self.wait_for_dma(&self.done, self.copy.len)?;
        }
        Ok(waited)
    }

    unsafe fn enqueue(&self) -> busway_cuda::Result<()> {
        let (mapping, range) = (self.file.range(), self.copy.host_range());
        for chunk in chunks_of(mapping.start, &range).map(|chunk| chunk_range(&mapping, chunk)) {
            let part = chunk.start.max(range.start)..chunk.end.min(range.end);
            let (host, len) = (self.file.alias(part.start), part.len());
            let device = self.copy.device + (part.start - range.start) as u64;
            // SAFETY: the chunk is pinned, and the device range has been checked.
            unsafe { Transfer { host, device, len, ..**self.copy }.enqueue() }?;
        }
        self.done.record(self.copy.stream)
    }

    fn wait_for_marker(&self) -> Result<Duration, Declined> {
        if self.marker.is_complete()? {
            return Ok(Duration::ZERO);
        }
        let started = Instant::now();
        if self.may_block() {
            // This event spins in `synchronize`, so a program that wants to sleep gets polling.
            let sleeps = self.copy.context().sleeps_while_waiting()?;
            let limit = self.copy.wait_limit().or(sleeps.then_some(Duration::MAX));
            wait_for(&self.marker, limit, sleeps).map_err(Declined::Driver)?;
        } else {
            wait_for(&self.marker, Some(self.brief_wait), false).map_err(|_| BUSY)?;
        }
        Ok(started.elapsed())
    }

    /// Even a DMA with nothing ahead of it on its stream can be stuck, behind a blocked stream that
    /// shares its hardware queue. No link is slower than a byte a nanosecond.
    fn wait_for_dma(&self, dma: &Event, len: usize) -> Result<(), Declined> {
        if self.may_block() {
            let limit = self.copy.wait_limit().map(|limit| limit.max(plan::STALL));
            return wait_for(dma, limit, false).map_err(Declined::Driver);
        }
        wait_for(dma, Some(Duration::from_nanos((len + MIB) as u64)), false).map_err(|_| BUSY)
    }

    /// Checks that the DMAs read what the program has mapped.
    fn check_source(&self) -> Result<Protection, Declined> {
        let range = self.copy.host_range();
        // The lease comes first, since the file could change between a check and the lease.
        let is_leased = self.copy.len < ALWAYS_WAITED_FROM
            && self.copy.waiting != Waiting::Allowed
            && self.hold_lease();
        if !(self.file.is_unchanged()
            && self.file.is_mapped_at(&range)
            && self.file.has_kept(&range))
        {
            return Err(Declined::File(NotInPlace::Changed));
        }
        Ok(if is_leased { Protection::Lease } else { Protection::None })
    }

    fn hold_lease(&self) -> bool {
        let Some(mut sources) = Sources::lock_within(Duration::ZERO) else { return false };
        let Some(pinned) = self.pinned(&mut sources) else { return false };
        let is_protected = pinned.lease.protects(&self.file, self.follows_closely);
        if is_protected {
            pinned.lease.hold_for(self.copy.stream.as_raw() as usize, self.done.clone());
        }
        is_protected
    }
}
