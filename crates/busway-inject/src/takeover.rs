//! Decides whether a driver copy goes through the engine, and counts the outcome.

use std::{cell::Cell, time::Instant};

use busway::{Admitted, Bypass, Direction, Transfer, Waiting};
use busway_cuda::{DevicePtr, MemoryKind, PointerInfo, StreamRef, sys::CUresult};
use busway_host::{fork, hook_guard};

use crate::{blocking, engines, pinned, stats, verify};

thread_local! {
    /// This count is incremented at the start and the end of each staged copy, and so is odd during one.
    static TAKEOVERS: Cell<u32> = const { Cell::new(0) };
    /// Whether this thread is staging a batch for the Python module, whose DMAs come through the hooks.
    pub static IS_IN_BATCH: Cell<bool> = const { Cell::new(false) };
    static STARTED: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Tells the recorder which of this thread's copies the driver is being called for, or zero for none.
#[cfg_attr(busway_preload, unsafe(no_mangle))]
extern "C" fn busway_current_takeover() -> u32 {
    Some(TAKEOVERS.get()).filter(|count| count % 2 == 1).unwrap_or(0)
}

/// Tells the recorder for how many nanoseconds this thread has been in its latest copy. A wait for
/// the stream polls, so the recorder sees no call for it.
#[cfg_attr(busway_preload, unsafe(no_mangle))]
extern "C" fn busway_takeover_age() -> u64 {
    STARTED.get().map_or(0, |started| started.elapsed().as_nanos() as u64)
}

/// A copy as the program asked for it.
#[derive(Clone, Copy)]
pub struct Request {
    pub to: DevicePtr,
    pub from: DevicePtr,
    pub len: usize,
    /// `None` where the driver is to tell from the addresses.
    pub direction: Option<Direction>,
    pub stream: StreamRef<'static>,
    pub waiting: Waiting,
}

impl Request {
    pub fn admit(self) -> Result<Admitted<'static>, Bypass> {
        if self.len < Transfer::MIN_LEN {
            return Err(Bypass::Small);
        }
        let direction = match self.direction {
            Some(direction) => direction,
            None if matches!(PointerInfo::of(self.to)?.kind, MemoryKind::Device(_)) => {
                Direction::Upload
            }
            None => Direction::Download,
        };
        let (host, device) = match direction {
            Direction::Upload => (self.from, self.to),
            Direction::Download => (self.to, self.from),
        };
        let Self { len, stream, waiting, .. } = self;
        let copy =
            Transfer { direction, host: host as *mut u8, device, len, stream, waiting }.admit()?;
        if pinned::overlaps(&copy.host_range()) {
            return Err(Bypass::PartlyPinned);
        }
        Ok(copy.with_fault_check())
    }
}

/// Makes the copy, or says why the driver must make all of it.
///
/// # Safety
/// The request must be one that the program passed to the driver.
#[inline]
pub unsafe fn single(request: Request) -> Result<(), Bypass> {
    if request.len < Transfer::MIN_LEN {
        return Err(Bypass::Small);
    }
    // SAFETY: passed on from the caller.
    attempt(|| unsafe { stage(&request.admit()?) })
}

/// Runs `work` under the hook guard, unless this is a forked child.
pub fn attempt(work: impl FnOnce() -> Result<(), Bypass>) -> Result<(), Bypass> {
    if fork::is_child() {
        return Err(Bypass::ForkedChild);
    }
    let counted = || {
        stats::attach_once();
        work()
    };
    hook_guard(counted).unwrap_or(Err(Bypass::Failure))
}

/// Gives the call's result. If busway did not copy these `len` bytes, the driver does.
#[inline]
pub fn finish(
    outcome: Result<(), Bypass>,
    len: usize,
    stream: StreamRef<'_>,
    driver: impl FnOnce() -> CUresult,
) -> CUresult {
    let Err(reason) = outcome else { return CUresult::CUDA_SUCCESS };
    if !IS_IN_BATCH.get() {
        stats::current().bypassed(reason).add(len);
    }
    if reason == Bypass::StreamStalled { blocking::observe(stream, driver) } else { driver() }
}

/// # Safety
/// As for [`single`].
pub unsafe fn stage(copy: &Admitted<'_>) -> Result<(), Bypass> {
    let engine = engines::for_context(copy.context())?;
    TAKEOVERS.set(TAKEOVERS.get().wrapping_add(1) | 1);
    STARTED.set(Some(Instant::now()));
    // SAFETY: the ranges are valid or the driver would fault on them too.
    let time = unsafe { engine.stage(copy) };
    TAKEOVERS.set(TAKEOVERS.get().wrapping_add(1));
    let time = time?;
    let stats = stats::current();
    // SAFETY: as above.
    if stats.verifies() && !unsafe { verify::device_copy(copy) } {
        return Err(Bypass::Failure);
    }
    stats.staged(copy.direction).add_timed(copy.len, time);
    Ok(())
}
