//! The link fills the ring; workers follow it.

use super::{Cargo, Flights, Prefault, link::Link};
use crate::{
    Bypass, plan,
    ring::Ring,
    stores::Stores,
    workers::{Backoff, Crew},
};

/// # Safety
/// The cargo's ranges must be valid, and the ring pinned for it and idle.
pub unsafe fn download(
    cargo: &impl Cargo,
    ring: &Ring,
    mut crew: Crew<'_>,
    prefault: &mut Prefault<'_>,
) -> Result<(), Bypass> {
    let len = cargo.len();
    let piece = plan::piece(len);
    let mut flights = Flights::default();
    let mut link = Link::new(cargo, ring, &mut flights);
    let mut backoff = Backoff::default();
    let task_at =
        |offset| cargo.task(offset, ring.at(offset), piece.min(len - offset), Stores::Streaming);
    loop {
        let delivered = crew.finished();
        if delivered == len {
            return Ok(());
        }
        let populated = prefault.advance(delivered + plan::PREFAULT_LEAD);
        loop {
            let chunk = plan::download_chunk(link.sent(), len).min(link.room());
            if chunk == 0 || link.sent() + chunk > delivered + ring.lap() {
                break;
            }
            // SAFETY: what the ring held a lap before this chunk has been delivered.
            unsafe { link.send(chunk) }?;
        }
        let landed = link.landed()?;
        if delivered == landed
            && cargo.stall_limit().is_some_and(|limit| backoff.idle_time() >= limit)
        {
            return Err(Bypass::StreamStalled);
        }
        // SAFETY: these pieces have landed, and no DMA returns to them until they are delivered.
        let released = unsafe { crew.release(landed.min(populated), task_at) };
        backoff.pause_unless(released || crew.help() || prefault.help());
    }
}
