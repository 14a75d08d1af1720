//! Picks the route of a driver copy, and counts the outcome.

use std::{cell::Cell, time::Duration};

use busway::{
    Admitted, Bypass, Direction, Transfer, Waiting,
    in_place::{self, Declined},
};
use busway_cuda::{DevicePtr, MemoryKind, PointerInfo, StreamRef, sys::CUresult};
use busway_host::{fork, hook_guard, mapped_file};
use busway_tensors::thresholds::MIN_SHORT_COPY_LEN;

use crate::{
    blocking, engines, pinned, recorder, runs,
    stats::{self, Counter},
    verify,
};

thread_local! {
    /// Whether this thread is staging a batch for the Python module, whose DMAs come through the hooks.
    pub static IS_IN_BATCH: Cell<bool> = const { Cell::new(false) };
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
    /// The copy, if its host side is pageable.
    pub fn transfer(self) -> Result<Transfer<'static>, Bypass> {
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
        let transfer = Transfer { direction, host: host as *mut u8, device, len, stream, waiting };
        transfer.check_pageable().map(|()| transfer)
    }
}

/// Adds the checks that only a hook needs or can make.
pub fn for_program(copy: Admitted<'_>) -> Result<Admitted<'_>, Bypass> {
    if pinned::overlaps(&copy.host_range()) {
        return Err(Bypass::PartlyPinned);
    }
    Ok(copy.with_fault_check())
}

/// Makes the copy, or says why the driver must make all of it.
///
/// # Safety
/// The request must be one that the program passed to the driver.
#[inline]
pub unsafe fn single(request: Request) -> Result<(), Bypass> {
    if request.len < MIN_SHORT_COPY_LEN {
        return Err(Bypass::Small);
    }
    let is_in_run = runs::continues_with(request.len);
    let may_be_in_file = || {
        request.direction != Some(Direction::Download)
            && mapped_file::may_be_in_file(request.from as usize)
    };
    // With cold caches, the first call to the driver would add several percent to such a copy.
    if request.len < Transfer::MIN_LEN && !is_in_run && !may_be_in_file() {
        return Err(Bypass::Small);
    }
    // SAFETY: passed on from the caller.
    attempt(|| unsafe { copy(request.transfer()?, is_in_run) })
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
    if let Err(reason) = outcome
        && !IS_IN_BATCH.get()
    {
        stats::current().bypassed(reason).add(len);
    }
    let result = match outcome {
        Ok(()) => CUresult::CUDA_SUCCESS,
        Err(Bypass::StreamStalled) => blocking::observe(stream, driver),
        Err(_) => driver(),
    };
    match outcome {
        _ if len < MIN_SHORT_COPY_LEN => {}
        Err(Bypass::Pinned | Bypass::Managed | Bypass::SameSide) => runs::leave_out(),
        _ => runs::note_return(),
    }
    result
}

/// Uploads a mapped file in place, and stages anything else.
///
/// # Safety
/// As for [`single`]. The host side must be pageable.
pub unsafe fn copy(transfer: Transfer<'_>, is_in_run: bool) -> Result<(), Bypass> {
    if transfer.direction == Direction::Upload
        && mapped_file::may_be_in_file(transfer.host as usize)
    {
        let stats = stats::current();
        let admit = || for_program(transfer.admit_for_dma()?);
        // SAFETY: passed on from the caller.
        match recorder::as_one_copy(|| unsafe { in_place::upload(transfer.host_range(), admit) }) {
            Ok(uploaded) => {
                stats.note_pinned_file(uploaded.newly_pinned);
                // SAFETY: as above.
                let is_equal = || unsafe { verify::device_copy(&transfer) };
                return count(&stats.file_uploads, transfer.len, uploaded.time, is_equal);
            }
            Err(Declined::Driver(reason)) => return Err(reason),
            Err(Declined::File(reason)) => stats.not_in_place(reason).add(transfer.len),
            Err(Declined::NotAFile) => {}
        }
    }
    // SAFETY: passed on from the caller.
    unsafe { stage(&for_program(transfer.admit_for_staging(is_in_run)?)?) }
}

/// # Safety
/// As for [`single`].
pub unsafe fn stage(copy: &Admitted<'_>) -> Result<(), Bypass> {
    let engine = engines::for_context(copy.context())?;
    // SAFETY: the ranges are valid or the driver would fault on them too.
    let time = recorder::as_one_copy(|| unsafe { engine.stage(copy) })?;
    let stats = stats::current();
    let counter = match copy.rows() {
        Some(_) => &stats.strided_copies,
        None if copy.is_in_run() => &stats.copies_in_runs,
        None => stats.staged(copy.direction),
    };
    // SAFETY: as above.
    count(counter, copy.len, time, || unsafe {
        match copy.rows() {
            Some(rows) => verify::strided_copy(copy, rows),
            None => verify::device_copy(copy),
        }
    })
}

fn count(
    counter: &Counter,
    len: usize,
    time: Duration,
    is_equal: impl FnOnce() -> bool,
) -> Result<(), Bypass> {
    if stats::current().verifies() && !is_equal() {
        return Err(Bypass::Failure);
    }
    counter.add_timed(len, time);
    Ok(())
}
