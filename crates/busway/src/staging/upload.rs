//! Workers fill the ring; the link follows them.

use std::time::Duration;

use busway_cuda::Result;

use super::link::Link;
use crate::{
    Transfer, host, plan,
    ring::Ring,
    workers::{Backoff, Crew, Task},
};

/// How long a copy that may not block still waits for its last DMA. Even an idle stream's can be
/// stuck, behind a blocked stream that shares its hardware queue.
const PATIENCE: Duration = Duration::from_millis(1);

#[derive(Debug, PartialEq, Eq)]
pub enum Landing {
    Complete,
    /// The source has been read, and the rest is on the stream.
    Pending,
}

/// # Safety
/// The transfer's ranges must be valid, and the ring pinned for it and idle.
pub unsafe fn upload(transfer: &Transfer<'_>, ring: &Ring, mut crew: Crew<'_>) -> Result<Landing> {
    let len = transfer.len;
    let piece = plan::piece(len);
    let mut link = Link::new(transfer, ring);
    let mut backoff = Backoff::default();
    let stores = plan::upload_stores(len, crew.threads(), host::shared_cache_size());
    let task_at = |offset| Task::Copy {
        to: ring.at(offset),
        from: transfer.host.wrapping_add(offset),
        len: piece.min(len - offset),
        stores,
    };
    loop {
        let landed = link.landed()?;
        if landed == len {
            return Ok(Landing::Complete);
        }
        if link.sent() == len && backoff.idle_time() > PATIENCE && !plan::may_wait(transfer) {
            return Ok(Landing::Pending);
        }
        let staged = crew.finished();
        // SAFETY: what the ring held a lap before these pieces has landed.
        unsafe { crew.release(len.min(landed + ring.lap()), task_at) };

        // Full chunks use the link best, so a short one goes only when the link is about to idle.
        let ready = (staged - link.sent()).min(link.room());
        let is_due = ready == link.room() || (ready >= plan::MIN_CHUNK && link.flights() < 2);
        if ready > 0 && is_due {
            // SAFETY: the workers are done with these bytes until they land.
            unsafe { link.send(ready) }?;
            backoff.pause_unless(true);
        } else {
            backoff.pause_unless(crew.help());
        }
    }
}
