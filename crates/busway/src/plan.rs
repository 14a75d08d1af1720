//! Every tuned size, and the choices made from a copy's length and the machine.

use std::time::Duration;

use busway_host::{KIB, MIB, stores::Stores};
use busway_tensors::thresholds::{MAX_RUN_GAP_NS, min_staged_len};

use crate::{Bypass, Direction};

/// The size of an engine's first ring. A download needs well over the workers' private caches
/// together, since the GPU writes at half the rate to lines that those still hold.
pub const FIRST_RING: usize = 48 * MIB;

/// Further rings serve concurrent copies, each of which needs only a share of the PCIe bandwidth.
pub const SMALL_RING: usize = 8 * MIB;

/// An upload uses less of its ring, so that the staged bytes stay in the shared cache.
const UPLOAD_RING: usize = 32 * MIB;

/// The most that one DMA moves. The link idles between DMAs: 4 MiB reach 97% of the pinned
/// bandwidth, and 1 MiB 91%.
pub const CHUNK: usize = 4 * MIB;

/// The least that one DMA moves, while the link would otherwise be idle.
pub const MIN_CHUNK: usize = 512 * KIB;

/// A DMA that is not complete after this long is behind other work, however slow the link is.
pub const STALL: Duration = Duration::from_millis(500);

/// Starting a DMA costs about as much as copying 128 KiB, so a kernel moves a batch's shorter parts.
pub const MAX_SEGMENT: usize = 128 * KIB;

/// The scatter/gather kernel copies at most this much per thread block, to use many multiprocessors.
pub const PER_BLOCK: usize = 256 * KIB;

/// From this many DMAs, batching them gains more than moving off the legacy stream costs.
pub const MIN_DMAS_TO_LEAVE_LEGACY: usize = 16;

/// Fewer calls to the driver than this cost less than a launch and its events.
pub const MIN_SEGMENTS: usize = 4;

/// A batch of downloads up to this long needs no workers: one thread copies it before another could wake.
pub const SMALL_DOWNLOADS: usize = 128 * KIB;

/// From this size a download is copied apart from its batch, so that its fresh pages can be huge ones.
pub const SEPARATE_DOWNLOAD: usize = 8 * MIB;

/// From this size a file's bytes stay in the cache of the worker that read them. Later pieces evict
/// them, so only the ends of a batch, or of a load's run of batches, are slow, by about 2 ms in all.
pub const LONG_READ: usize = 1024 * MIB;

/// How far ahead of a download its fresh pages are faulted. That gives every thread a huge page,
/// and lets the DMAs start before all pages are there.
pub const PREFAULT_LEAD: usize = 64 * MIB;

/// How long a bounded wait for a stream may last. The driver then makes the copy, which at 10 GB/s
/// adds at most 5% to the time waited.
pub fn wait_limit(len: usize) -> Duration {
    STALL + Duration::from_millis(2 * (len / MIB) as u64)
}

/// The check for faults covers the gaps between rows too. Past this many times the rows' own bytes, it
/// costs more than staging gains.
pub const MAX_CHECKED_SPAN: usize = 32;

/// This many workers stay awake during a run. With the caller, they can fill the link.
pub const RUN_WORKERS: usize = 7;

/// How long they stay awake after a copy of a run.
pub const RUN_GAP: Duration = Duration::from_nanos(MAX_RUN_GAP_NS);

/// How many workers are worth waking for a copy.
pub fn workers_for(len: usize) -> usize {
    len / (256 * KIB)
}

/// The shortest copy that is ever staged.
pub fn min_len(direction: Direction, is_in_run: bool) -> usize {
    min_staged_len(direction == Direction::Upload, is_in_run)
}

/// Whether staging a copy of at least [`min_len`] beats the driver. Fresh pages always gain, by being faulted in bulk.
pub fn check_gain(
    len: usize,
    threads: usize,
    is_fresh: bool,
    is_in_run: bool,
) -> Result<(), Bypass> {
    let min_len = match threads {
        _ if is_fresh => 0,
        0 | 1 => return Err(Bypass::OneCore),
        2 | 3 if !is_in_run => 2 * MIB,
        _ => 0,
    };
    if len >= min_len { Ok(()) } else { Err(Bypass::Small) }
}

/// How much a thread copies at a time: little enough to start the first DMA early, and to spread a
/// short copy over the threads. It divides [`MIN_CHUNK`].
pub fn piece(len: usize) -> usize {
    match len {
        _ if len < MIB => 32 * KIB,
        _ if len <= 16 * MIB => 64 * KIB,
        _ => 128 * KIB,
    }
}

/// How much of a ring a copy can use.
pub fn active_len(direction: Direction, len: usize) -> usize {
    let longest = if direction == Direction::Upload { UPLOAD_RING } else { FIRST_RING };
    len.min(longest).next_multiple_of(CHUNK)
}

/// The stores that fill the ring. With non-temporal stores a byte uses the memory bus three times,
/// which can cap an upload below the PCIe bandwidth. In the shared cache it uses the bus once, but
/// each thread is slower, so that needs many threads.
pub fn upload_stores(len: usize, threads: usize, shared_cache: usize) -> Stores {
    let can_cache = shared_cache >= 3 * UPLOAD_RING && threads >= 12;
    if can_cache && len >= 16 * MIB { Stores::Shared } else { Stores::Streaming }
}

/// The length of a download's next DMA. The first are short so that workers start early, and the
/// last so that workers finish just after them.
pub fn download_chunk(sent: usize, len: usize) -> usize {
    let ramp = sent.min((len - sent) / 2) / MIN_CHUNK * MIN_CHUNK;
    ramp.clamp(MIN_CHUNK, CHUNK).min(len - sent)
}
