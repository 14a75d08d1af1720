//! The checks that decide whether busway can make a copy with exactly the driver's result.

use std::ops::{Deref, Range};

use busway_cuda::{Context, Device, DevicePtr, MemoryKind, PointerInfo, StreamRef};
use busway_host::{pages, workers::Workers};

use crate::{Bypass, Direction, Transfer, plan, strided::Rows};

/// A [`Transfer`] that is safe to stage in this thread's context.
#[derive(Debug)]
pub struct Admitted<'s> {
    /// For a 2D or 3D copy, its length is that of all the rows together.
    transfer: Transfer<'s>,
    context: Context,
    pub(crate) rows: Option<Rows>,
    pub(crate) checks_faults: bool,
    pub(crate) is_in_run: bool,
}

impl<'s> Transfer<'s> {
    /// Checks, without blocking, that staging would give exactly the driver's result.
    pub fn admit(self) -> Result<Admitted<'s>, Bypass> {
        if self.len < Self::MIN_LEN {
            return Err(Bypass::Small);
        }
        self.check_pageable()?;
        self.admit_for_staging(false)
    }

    /// The first of [`admit`](Self::admit)'s checks, which is enough to refuse most copies.
    #[doc(hidden)]
    pub fn check_pageable(&self) -> Result<(), Bypass> {
        match PointerInfo::of(self.host as u64)?.kind {
            MemoryKind::Pageable => Ok(()),
            MemoryKind::Pinned => Err(Bypass::Pinned),
            MemoryKind::Managed => Err(Bypass::Managed),
            MemoryKind::Device(_) => Err(Bypass::SameSide),
        }
    }

    /// The rest of them. A copy that `is_in_run` follows closely on others, and may be shorter.
    #[doc(hidden)]
    pub fn admit_for_staging(self, is_in_run: bool) -> Result<Admitted<'s>, Bypass> {
        self.check_likely_gain(is_in_run)?;
        Admitted { is_in_run, ..self.admit_for_dma()? }.if_mapped()
    }

    /// The rest of them, for a copy whose host memory no thread will touch.
    #[doc(hidden)]
    pub fn admit_for_dma(self) -> Result<Admitted<'s>, Bypass> {
        let device = device_holding(self.device, self.len)?;
        Admitted::new(self, None, Some(device))
    }

    /// With few cores most short copies are declined, and the other checks would slow them.
    pub(crate) fn check_likely_gain(&self, is_in_run: bool) -> Result<(), Bypass> {
        if self.len < plan::min_len(self.direction, is_in_run) {
            return Err(Bypass::Small);
        }
        let may_be_fresh =
            self.direction == Direction::Download && self.len >= 2 * pages::HUGE_PAGE;
        Workers::largest_pool()
            .map_or(Ok(()), |threads| plan::check_gain(self.len, threads, may_be_fresh, is_in_run))
    }
}

impl<'s> Admitted<'s> {
    /// `device` holds the GPU's side of the copy, if that is known.
    pub(crate) fn new(
        transfer: Transfer<'s>,
        rows: Option<Rows>,
        device: Option<Device>,
    ) -> Result<Self, Bypass> {
        let context = context_of(transfer.stream)?;
        let copy = Self { transfer, context, rows, checks_faults: false, is_in_run: false };
        if PointerInfo::of(copy.host_range().end as u64 - 1)?.kind != MemoryKind::Pageable {
            return Err(Bypass::PartlyPinned);
        }
        match device {
            Some(device) if device != Context::current_device()? => Err(Bypass::OtherContext),
            _ => Ok(copy),
        }
    }

    pub(crate) fn if_mapped(self) -> Result<Self, Bypass> {
        if pages::is_mapped(self.host_range()) { Ok(self) } else { Err(Bypass::BadRange) }
    }

    /// Makes `stage` refuse the copy if its host memory would fault, and the program has a SIGSEGV or
    /// SIGBUS handler.
    pub fn with_fault_check(self) -> Self {
        Self { checks_faults: true, ..self }
    }

    #[doc(hidden)]
    pub fn is_in_run(&self) -> bool {
        self.is_in_run
    }

    /// The layout of a 2D or 3D copy.
    #[doc(hidden)]
    pub fn rows(&self) -> Option<&Rows> {
        self.rows.as_ref()
    }

    pub fn context(&self) -> Context {
        self.context
    }

    /// The host addresses that the copy reads or writes, with any gaps between its rows.
    pub fn host_range(&self) -> Range<usize> {
        self.rows.as_ref().map_or_else(|| self.transfer.host_range(), Rows::host_range)
    }
}

impl<'s> Deref for Admitted<'s> {
    type Target = Transfer<'s>;

    fn deref(&self) -> &Transfer<'s> {
        &self.transfer
    }
}

/// The current context, if the stream is one of its ordinary streams.
fn context_of(stream: StreamRef<'_>) -> Result<Context, Bypass> {
    if stream.is_capturing()? {
        return Err(Bypass::Capture);
    }
    if stream.is_green()? {
        return Err(Bypass::GreenContext);
    }
    let context = Context::current()?.ok_or(Bypass::OtherContext)?;
    if stream.context()? == Some(context) { Ok(context) } else { Err(Bypass::OtherContext) }
}

/// The driver refuses a bad range before it writes anything, while staging would write a part first.
pub(crate) fn device_holding(start: DevicePtr, len: usize) -> Result<Device, Bypass> {
    let first = PointerInfo::of(start)?;
    let device = match first.kind {
        MemoryKind::Device(device) => device,
        MemoryKind::Managed => return Err(Bypass::Managed),
        MemoryKind::Pinned => return Err(Bypass::SameSide),
        MemoryKind::Pageable => return Err(Bypass::BadRange),
    };
    let end = start.checked_add(len as u64).ok_or(Bypass::BadRange)?;
    if end > first.allocation.end {
        return Err(Bypass::BadRange);
    }
    let (mut address, mut info) = (start, first);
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
