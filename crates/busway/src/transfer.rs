//! One copy between host and GPU, and the checks that decide whether staging it is safe.

use std::{
    ops::{Deref, Range},
    time::Duration,
};

use busway_cuda::{Context, Device, DevicePtr, MemoryKind, PointerInfo, StreamRef, call};
use busway_host::{pages, workers::Workers};
use busway_tensors::thresholds::{MIN_BUSY_STREAM_LEN, MIN_COPY_LEN};

use crate::{Bypass, Direction, plan};

/// Whether a copy may block until earlier work on its stream is done.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Waiting {
    Allowed,
    /// For a limited time, after which the copy is left to the driver. A program whose stream waits
    /// for the calling thread then goes on exactly if the driver's own call would have let it.
    Bounded,
    /// As `Bounded` where the driver's own `Async` copy is expected to block, and otherwise never.
    AsDriver,
    Never,
}

/// A copy between host memory and device memory, in the order of a stream.
#[derive(Debug, Clone, Copy)]
pub struct Transfer<'s> {
    pub direction: Direction,
    pub host: *mut u8,
    pub device: DevicePtr,
    pub len: usize,
    pub stream: StreamRef<'s>,
    pub waiting: Waiting,
}

/// A [`Transfer`] that is safe to stage in this thread's context.
#[derive(Debug)]
pub struct Admitted<'s> {
    transfer: Transfer<'s>,
    context: Context,
    pub(crate) checks_faults: bool,
}

impl<'s> Transfer<'s> {
    /// No shorter copy is ever staged.
    pub const MIN_LEN: usize = MIN_COPY_LEN;

    /// Checks, without blocking, that staging would give exactly the driver's result.
    pub fn admit(self) -> Result<Admitted<'s>, Bypass> {
        if self.len < Self::MIN_LEN {
            return Err(Bypass::Small);
        }
        self.check_host_range()?;
        let device = self.check_device_range()?;
        if self.stream.is_capturing()? {
            return Err(Bypass::Capture);
        }
        if self.stream.is_green()? {
            return Err(Bypass::GreenContext);
        }
        let context = Context::current()?.ok_or(Bypass::OtherContext)?;
        if self.stream.context()? != Some(context) || context.device()? != device {
            return Err(Bypass::OtherContext);
        }
        Ok(Admitted { transfer: self, context, checks_faults: false })
    }

    /// Hands the copy to the driver's `Async` call.
    ///
    /// # Safety
    /// Both ranges must stay valid, and the destination unshared, until the stream has run it.
    pub(crate) unsafe fn enqueue(&self) -> busway_cuda::Result<()> {
        let (host, stream) = (self.host.cast(), self.stream.as_raw());
        // SAFETY: the caller guarantees the ranges.
        unsafe {
            match self.direction {
                Direction::Upload => {
                    call!(cuMemcpyHtoDAsync_v2(self.device, host, self.len, stream))
                }
                Direction::Download => {
                    call!(cuMemcpyDtoHAsync_v2(host, self.device, self.len, stream))
                }
            }
        }
    }

    /// How long it may wait for earlier work on its stream. `None` means no limit.
    pub(crate) fn wait_limit(&self) -> Option<Duration> {
        let is_buffered = self.direction == Direction::Upload && self.len < MIN_BUSY_STREAM_LEN;
        match self.waiting {
            Waiting::Allowed => None,
            Waiting::Never => Some(Duration::ZERO),
            Waiting::AsDriver if is_buffered => Some(Duration::ZERO),
            Waiting::AsDriver | Waiting::Bounded => Some(plan::wait_limit(self.len)),
        }
    }

    /// The host addresses that the copy reads or writes.
    pub fn host_range(&self) -> Range<usize> {
        self.host as usize..(self.host as usize).saturating_add(self.len)
    }

    fn check_host_range(&self) -> Result<(), Bypass> {
        let range = self.host_range();
        match PointerInfo::of(range.start as u64)?.kind {
            MemoryKind::Pageable => {}
            MemoryKind::Pinned => return Err(Bypass::Pinned),
            MemoryKind::Managed => return Err(Bypass::Managed),
            MemoryKind::Device(_) => return Err(Bypass::SameSide),
        }
        // With few cores most short copies are declined, and the checks below would slow them.
        if let Some(threads) = Workers::largest_pool() {
            let may_be_fresh =
                self.direction == Direction::Download && self.len >= 2 * pages::HUGE_PAGE;
            plan::check_gain(self.len, threads, may_be_fresh)?;
        }
        if PointerInfo::of(range.end as u64 - 1)?.kind != MemoryKind::Pageable {
            return Err(Bypass::PartlyPinned);
        }
        if pages::is_mapped(range) { Ok(()) } else { Err(Bypass::BadRange) }
    }

    /// The driver refuses a bad range before it writes anything, while staging would write a part first.
    fn check_device_range(&self) -> Result<Device, Bypass> {
        let first = PointerInfo::of(self.device)?;
        let device = match first.kind {
            MemoryKind::Device(device) => device,
            MemoryKind::Managed => return Err(Bypass::Managed),
            MemoryKind::Pinned => return Err(Bypass::SameSide),
            MemoryKind::Pageable => return Err(Bypass::BadRange),
        };
        let end = self.device.checked_add(self.len as u64).ok_or(Bypass::BadRange)?;
        if end > first.allocation.end {
            return Err(Bypass::BadRange);
        }
        let (mut address, mut info) = (self.device, first);
        loop {
            if info.kind != MemoryKind::Device(device) || !info.is_read_write {
                return Err(Bypass::BadRange);
            }
            match PointerInfo::mapping_end(address)? {
                next if next >= end => return Ok(device),
                next if next > address => address = next,
                _ => return Err(Bypass::BadRange),
            }
            info = PointerInfo::of(address)?;
        }
    }
}

impl Admitted<'_> {
    /// Makes `stage` refuse the copy if its host memory would fault, and the program has a SIGSEGV or
    /// SIGBUS handler.
    pub fn with_fault_check(self) -> Self {
        Self { checks_faults: true, ..self }
    }

    pub fn context(&self) -> Context {
        self.context
    }
}

impl<'s> Deref for Admitted<'s> {
    type Target = Transfer<'s>;

    fn deref(&self) -> &Transfer<'s> {
        &self.transfer
    }
}
