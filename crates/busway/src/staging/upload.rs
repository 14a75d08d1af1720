//! Workers fill the ring; the link follows them.

use super::{Cargo, Flights, link::Link};
use crate::{
    Bypass, host, plan,
    ring::Ring,
    workers::{Backoff, Crew},
};

#[derive(Debug, PartialEq, Eq)]
pub enum Landing {
    Complete,
    /// The source has been read, and the rest is on the stream.
    Pending,
}

/// # Safety
/// The cargo's ranges must be valid, and the ring pinned for it and idle but for the flights.
pub unsafe fn upload(
    cargo: &impl Cargo,
    ring: &Ring,
    flights: &mut Flights,
    mut crew: Crew<'_>,
) -> Result<Landing, Bypass> {
    let len = cargo.len();
    let piece = plan::piece(len);
    let mut link = Link::new(cargo, ring, flights);
    let place = link.places();
    let mut backoff = Backoff::default();
    let stores = plan::upload_stores(len, crew.threads(), host::shared_cache_size());
    let task_at = |offset| cargo.task(offset, place(offset), piece.min(len - offset), stores);
    loop {
        if link.landed()? == len {
            return Ok(Landing::Complete);
        }
        if link.sent() == len && cargo.patience().is_some_and(|limit| backoff.idle_time() >= limit)
        {
            return Ok(Landing::Pending);
        }
        if link.sent() < len
            && link.sent() >= link.vacant()
            && cargo.stall_limit().is_some_and(|limit| backoff.idle_time() >= limit)
        {
            return Err(Bypass::StreamStalled);
        }
        let staged = crew.finished();
        // SAFETY: what the ring held a lap before these pieces has landed.
        unsafe { crew.release(len.min(link.vacant()), task_at) };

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
