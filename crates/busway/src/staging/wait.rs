//! Waits for a stream's earlier work, holding nothing that another copy needs.

use std::{
    hint, thread,
    time::{Duration, Instant},
};

use busway_cuda::Event;
use busway_host::workers::Backoff;

use super::prefault::Prefault;
use crate::Bypass;

/// A pause between two polls is this small a part of the time waited, which bounds what it adds.
const PAUSES_PER_WAIT: u32 = 256;

/// A sleep takes about 50 µs longer than was asked for.
const SHORTEST_SLEEP: Duration = Duration::from_micros(50);

/// Faults a download's pages meanwhile. With `sleeps`, the program has asked its threads not to spin.
pub fn wait_for_earlier_work(
    marker: &Event,
    prefault: &mut Prefault<'_>,
    limit: Option<Duration>,
    sleeps: bool,
) -> Result<(), Bypass> {
    let (started, mut backoff) = (Instant::now(), Backoff::default());
    while !marker.is_complete()? {
        let waited = started.elapsed();
        match limit {
            Some(limit) if waited >= limit => return Err(Bypass::StreamStalled),
            _ if !prefault.is_done() => {
                prefault.advance(usize::MAX);
                backoff.pause_unless(prefault.help());
            }
            // The driver has no wait with a time limit.
            Some(_) => pause(waited / PAUSES_PER_WAIT, sleeps),
            None => marker.synchronize()?,
        }
    }
    Ok(())
}

/// As [`wait_for_earlier_work`], with no pages to fault.
pub fn wait_for(event: &Event, limit: Option<Duration>, sleeps: bool) -> Result<(), Bypass> {
    wait_for_earlier_work(event, &mut Prefault::none(0), limit, sleeps)
}

fn pause(time: Duration, sleeps: bool) {
    if sleeps || time >= SHORTEST_SLEEP {
        return thread::sleep(time.max(Duration::from_micros(1)));
    }
    let end = Instant::now() + time;
    while Instant::now() < end {
        hint::spin_loop();
    }
}
