//! Every tuned size, and the choices made from a copy's length and the machine.

use std::time::Duration;

use crate::{Bypass, Direction, KIB, MIB, Transfer, Waiting, stores::Stores};

pub const MIN_LEN: usize = MIB;

/// An engine's first ring. A download's lap must be well over the workers' private caches together:
/// the GPU writes lines that they still hold at half the rate.
pub const FIRST_RING: usize = 48 * MIB;

/// Further rings serve copies that share the link, and need not fill it alone.
pub const SMALL_RING: usize = 8 * MIB;

/// An upload's lap is shorter, to stay in the shared cache.
const UPLOAD_LAP: usize = 32 * MIB;

/// The most that one DMA moves. Shorter ones leave the link idle between them: 4 MiB reach 97% of
/// the pinned rate, 1 MiB 91%.
pub const CHUNK: usize = 4 * MIB;

/// The least that one DMA moves, while the link would otherwise be idle.
pub const MIN_CHUNK: usize = 512 * KIB;

/// Version 580 of the driver buffers 2 MiB of an `Async` upload without waiting for its stream, and
/// blocks from 3 MiB. Only speed depends on this, since [`wait_limit`] bounds every such wait.
const DRIVER_BLOCKS_FROM: usize = 4 * MIB;

/// A DMA that has not landed after this long is behind other work, however slow the link is.
pub const STALL: Duration = Duration::from_millis(500);

/// A DMA costs about what 128 KiB take to cross, so a kernel moves a batch's shorter parts.
pub const LONGEST_SEGMENT: usize = 128 * KIB;

/// Fewer calls to the driver than this cost less than a launch and its events.
pub const LEAST_SEGMENTS: usize = 4;

/// A batch of downloads up to this long needs no workers: one thread copies it before another could wake.
pub const TRAY: usize = 128 * KIB;

/// From here a download in a batch goes by itself, so that its fresh pages can be huge ones.
pub const LONE_DOWNLOAD: usize = 8 * MIB;

/// How long a copy may wait for earlier work on its stream, if not for ever.
pub fn wait_limit(transfer: &Transfer<'_>) -> Option<Duration> {
    let is_buffered = transfer.direction == Direction::Upload && transfer.len < DRIVER_BLOCKS_FROM;
    match transfer.waiting {
        Waiting::Allowed => None,
        Waiting::Never => Some(Duration::ZERO),
        Waiting::AsDriver if is_buffered => Some(Duration::ZERO),
        // The driver then makes the copy, which at 10 GB/s adds at most 5% to the time waited.
        Waiting::AsDriver | Waiting::Bounded => {
            Some(STALL + Duration::from_millis(2 * (transfer.len / MIB) as u64))
        }
    }
}

/// Whether staging beats the driver. Fresh pages always gain, by being faulted in bulk.
pub fn check_gain(len: usize, threads: usize, is_fresh: bool) -> Result<(), Bypass> {
    let min_len = match threads {
        _ if is_fresh => 0,
        0 | 1 => return Err(Bypass::OneCore),
        2 | 3 => 2 * MIB,
        _ => MIN_LEN,
    };
    if len >= min_len { Ok(()) } else { Err(Bypass::Small) }
}

/// How much a thread copies at a time: small enough to start the link early and to share out a
/// short copy. It divides [`MIN_CHUNK`].
pub fn piece(len: usize) -> usize {
    if len <= 16 * MIB { 64 * KIB } else { 128 * KIB }
}

/// How much of a ring a copy can use.
pub fn lap(direction: Direction, len: usize) -> usize {
    let longest = if direction == Direction::Upload { UPLOAD_LAP } else { FIRST_RING };
    len.min(longest).next_multiple_of(CHUNK)
}

/// The stores that fill the ring. A streamed byte crosses the memory bus three times, which can cap
/// an upload below the link's rate. One left in the cache that the GPU reads from crosses once, but
/// each thread is slower, so it takes many.
pub fn upload_stores(len: usize, threads: usize, shared_cache: usize) -> Stores {
    let can_cache = shared_cache >= 3 * UPLOAD_LAP && threads >= 12;
    if can_cache && len >= 16 * MIB { Stores::Shared } else { Stores::Streaming }
}

/// From here a file's bytes stay where the kernel wrote them. Later pieces push them out of the
/// worker's cache, so only a batch's ends are slow, by about 2 ms in all.
pub const LONG_READ: usize = 1024 * MIB;

/// How far ahead of a download its fresh pages are faulted: room for a huge page on every thread,
/// without putting the link's work behind all of it.
pub const PREFAULT_LEAD: usize = 64 * MIB;

/// The length of a download's next DMA: short at first, so that threads start early, and short at
/// the end, so that they finish just after the link does.
pub fn download_chunk(sent: usize, len: usize) -> usize {
    let ramp = sent.min((len - sent) / 2) / MIN_CHUNK * MIN_CHUNK;
    ramp.clamp(MIN_CHUNK, CHUNK).min(len - sent)
}
