//! What goes through the ring: one copy, or a batch of them laid end to end.

use std::time::Duration;

use busway_cuda::{Result, StreamRef};

use crate::{Direction, Transfer, plan, stores::Stores, workers::Task};

/// How long a copy that may not block still waits for its last DMA. Even an idle stream's can be
/// stuck, behind a blocked stream that shares its hardware queue.
const PATIENCE: Duration = Duration::from_millis(1);

/// In each method, the `len` bytes from `offset` on lie in the ring at `staged`.
pub trait Cargo {
    fn direction(&self) -> Direction;
    fn len(&self) -> usize;
    fn stream(&self) -> StreamRef<'_>;

    /// How long an upload that is all on its stream waits to land, if not for ever.
    fn patience(&self) -> Option<Duration>;

    /// How long it waits for the link while some of its bytes are not yet copied, if not for ever.
    fn stall_limit(&self) -> Option<Duration> {
        None
    }

    /// Whether it may follow another round the ring, and be followed.
    fn is_chained(&self) -> bool {
        false
    }

    /// Moves the bytes between the host and the ring.
    fn task(&self, offset: usize, staged: *mut u8, len: usize, stores: Stores) -> Task;

    /// Has the stream move the bytes between the ring and the GPU.
    ///
    /// # Safety
    /// As for [`Transfer::enqueue`].
    unsafe fn enqueue(&self, offset: usize, staged: *mut u8, len: usize) -> Result<()>;
}

impl Cargo for Transfer<'_> {
    fn direction(&self) -> Direction {
        self.direction
    }

    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> StreamRef<'_> {
        self.stream
    }

    fn patience(&self) -> Option<Duration> {
        plan::wait_limit(self).map(|limit| limit.max(PATIENCE))
    }

    fn stall_limit(&self) -> Option<Duration> {
        plan::wait_limit(self).map(|limit| limit.max(plan::STALL))
    }

    fn task(&self, offset: usize, staged: *mut u8, len: usize, stores: Stores) -> Task {
        let host = self.host.wrapping_add(offset);
        match self.direction {
            Direction::Upload => Task::Copy { to: staged, from: host, len, stores },
            Direction::Download => Task::Copy { to: host, from: staged, len, stores },
        }
    }

    unsafe fn enqueue(&self, offset: usize, staged: *mut u8, len: usize) -> Result<()> {
        let device = self.device + offset as u64;
        // SAFETY: passed on from the caller.
        unsafe { Transfer::enqueue(&Transfer { host: staged, device, len, ..*self }) }
    }
}
