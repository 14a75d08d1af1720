//! Host to device (H2D): workers fill the ring, and DMAs send each finished part.

use busway_host::{
    shared_cache_size,
    workers::{Backoff, JobQueue},
};

use super::{copy::StagedCopy, dma_queue::DmaQueue, in_flight::InFlightDmas, ring::Ring};
use crate::{Bypass, plan};

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    Complete,
    /// The source has been read, and the rest is on the stream.
    Pending,
}

/// # Safety
/// The copy's ranges must be valid, and the ring pinned for it and idle apart from `dmas`.
pub unsafe fn upload(
    copy: &impl StagedCopy,
    ring: &Ring,
    dmas: &mut InFlightDmas,
    mut jobs: JobQueue<'_>,
) -> Result<Progress, Bypass> {
    let len = copy.len();
    let piece = plan::piece(len);
    let mut queue = DmaQueue::new(copy, ring, dmas);
    let place = queue.places();
    let mut backoff = Backoff::default();
    let stores = plan::upload_stores(len, jobs.threads(), shared_cache_size());
    let task_at = |offset| copy.task(offset, place(offset), piece.min(len - offset), stores);
    loop {
        if queue.completed()? == len {
            return Ok(Progress::Complete);
        }
        if queue.sent() == len && copy.timeout().is_some_and(|limit| backoff.idle_time() >= limit) {
            return Ok(Progress::Pending);
        }
        if queue.sent() < len
            && queue.sent() >= queue.free_until()
            && copy.stall_limit().is_some_and(|limit| backoff.idle_time() >= limit)
        {
            return Err(Bypass::StreamStalled);
        }
        let staged = jobs.finished();
        // SAFETY: the DMAs that last used this part of the ring are complete.
        unsafe { jobs.release(len.min(queue.free_until()), task_at) };

        // Full chunks use the link best, so a short one goes only when the link is about to idle.
        let ready = (staged - queue.sent()).min(queue.max_send());
        let is_due =
            ready == queue.max_send() || (ready >= plan::MIN_CHUNK && queue.in_flight() < 2);
        if ready > 0 && is_due {
            // SAFETY: the workers are done with these bytes until their DMA is complete.
            unsafe { queue.send(ready) }?;
            backoff.pause_unless(true);
        } else {
            backoff.pause_unless(jobs.help());
        }
    }
}
