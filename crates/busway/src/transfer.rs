//! One copy between host and GPU.

use std::{ops::Range, time::Duration};

use busway_cuda::{DevicePtr, StreamRef, call};
use busway_tensors::thresholds::{MAX_BUFFERED_LEN, MIN_COPY_LEN};

use crate::{Direction, plan};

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

impl Transfer<'_> {
    /// No shorter copy is staged on its own.
    pub const MIN_LEN: usize = MIN_COPY_LEN;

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

    /// Whether the driver would read the source at once, and return without waiting for the stream.
    pub(crate) fn is_buffered(&self) -> bool {
        self.direction == Direction::Upload
            && self.len <= MAX_BUFFERED_LEN
            && matches!(self.waiting, Waiting::AsDriver | Waiting::Never)
    }

    /// How long it may wait for earlier work on its stream. `None` means no limit.
    pub(crate) fn wait_limit(&self) -> Option<Duration> {
        match self.waiting {
            Waiting::Allowed => None,
            Waiting::Never => Some(Duration::ZERO),
            Waiting::AsDriver if self.is_buffered() => Some(Duration::ZERO),
            Waiting::AsDriver | Waiting::Bounded => Some(plan::wait_limit(self.len)),
        }
    }

    /// The host addresses that the copy reads or writes.
    pub fn host_range(&self) -> Range<usize> {
        self.host as usize..(self.host as usize).saturating_add(self.len)
    }
}
