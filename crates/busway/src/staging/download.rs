//! Device to host (D2H): DMAs fill the ring, and workers copy out each finished part.

use busway_host::{
    stores::Stores,
    workers::{Backoff, JobQueue},
};

use super::{
    copy::StagedCopy, dma_queue::DmaQueue, in_flight::InFlightDmas, prefault::Prefault, ring::Ring,
};
use crate::{Bypass, plan};

/// # Safety
/// The copy's ranges must be valid, and the ring pinned for it and idle.
pub unsafe fn download(
    copy: &impl StagedCopy,
    ring: &Ring,
    mut jobs: JobQueue<'_>,
    prefault: &mut Prefault<'_>,
) -> Result<(), Bypass> {
    let len = copy.len();
    let piece = plan::piece(len);
    let mut dmas = InFlightDmas::default();
    let mut queue = DmaQueue::new(copy, ring, &mut dmas);
    let mut backoff = Backoff::default();
    let task_at =
        |offset| copy.task(offset, ring.at(offset), piece.min(len - offset), Stores::Streaming);
    loop {
        let delivered = jobs.finished();
        if delivered == len {
            return Ok(());
        }
        let populated = prefault.advance(delivered + plan::PREFAULT_LEAD);
        loop {
            let chunk = plan::download_chunk(queue.sent(), len).min(queue.max_send());
            if chunk == 0 || queue.sent() + chunk > delivered + ring.active_len() {
                break;
            }
            // SAFETY: what this part of the ring last held has been delivered.
            unsafe { queue.send(chunk) }?;
        }
        let completed = queue.completed()?;
        if delivered == completed
            && copy.stall_limit().is_some_and(|limit| backoff.idle_time() >= limit)
        {
            return Err(Bypass::StreamStalled);
        }
        // SAFETY: these pieces have arrived, and no DMA overwrites them until they are delivered.
        let released = unsafe { jobs.release(completed.min(populated), task_at) };
        backoff.pause_unless(released || jobs.help() || prefault.help());
    }
}
