//! What is staged through a ring: one copy, or a batch of copies that are packed one after another.

use std::time::Duration;

use busway_cuda::{Result, StreamRef};
use busway_host::{stores::Stores, workers::Task};

use crate::{Admitted, Direction, Transfer, plan};

/// How long a copy that may not block still waits for its last DMA. Even an idle stream's can be
/// stuck, behind a blocked stream that shares its hardware queue.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(1);

/// The defaults are those of a batch. In each method, the `len` bytes from `offset` on are in the
/// ring at `staged`.
#[expect(clippy::len_without_is_empty, reason = "an empty copy is never staged")]
pub trait StagedCopy {
    fn direction(&self) -> Direction;
    fn len(&self) -> usize;
    fn stream(&self) -> StreamRef<'_>;

    /// How long an upload waits for its last DMA once all are on the stream. `None` means no timeout.
    fn timeout(&self) -> Option<Duration> {
        Some(Duration::ZERO)
    }

    /// How long it waits for a DMA while some of its bytes are not yet copied. `None` means no timeout.
    fn stall_limit(&self) -> Option<Duration> {
        None
    }

    /// Whether it may share a ring with the copies before and after it, while their DMAs are in flight.
    fn is_chained(&self) -> bool {
        self.direction() == Direction::Upload
    }

    /// Moves the bytes between the host and the ring.
    fn task(&self, offset: usize, staged: *mut u8, len: usize, stores: Stores) -> Task;

    /// Has the stream move the bytes between the ring and the GPU.
    ///
    /// # Safety
    /// As for [`Transfer::enqueue`].
    unsafe fn enqueue(&self, offset: usize, staged: *mut u8, len: usize) -> Result<()>;
}

impl StagedCopy for Admitted<'_> {
    fn direction(&self) -> Direction {
        self.direction
    }

    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> StreamRef<'_> {
        self.stream
    }

    fn timeout(&self) -> Option<Duration> {
        let shortest = if self.is_chained() { Duration::ZERO } else { SHORTEST_TIMEOUT };
        self.wait_limit().map(|limit| limit.max(shortest))
    }

    fn is_chained(&self) -> bool {
        self.is_in_run && self.is_buffered()
    }

    fn stall_limit(&self) -> Option<Duration> {
        self.wait_limit().map(|limit| limit.max(plan::STALL))
    }

    fn task(&self, offset: usize, staged: *mut u8, len: usize, stores: Stores) -> Task {
        if let Some(rows) = &self.rows {
            return Task::of(rows, offset, staged, len, stores);
        }
        let host = self.host.wrapping_add(offset);
        match self.direction {
            Direction::Upload => Task::Copy { to: staged, from: host, len, stores },
            Direction::Download => Task::Copy { to: host, from: staged, len, stores },
        }
    }

    unsafe fn enqueue(&self, offset: usize, staged: *mut u8, len: usize) -> Result<()> {
        let flat = || Transfer { host: staged, device: self.device + offset as u64, len, ..**self };
        // SAFETY: passed on from the caller.
        unsafe {
            match &self.rows {
                Some(rows) => rows.enqueue(offset, staged, len, self.stream),
                None => flat().enqueue(),
            }
        }
    }
}
