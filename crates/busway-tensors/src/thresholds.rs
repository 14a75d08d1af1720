//! The sizes at which busway's copy engine takes over. They are in this crate because both the engine
//! and the portable cost model can depend on it.

/// No shorter copy is staged, unless it is part of a run.
pub const MIN_COPY_LEN: usize = 1 << 20;

/// No shorter copy is staged as part of a run, or uploaded straight from a mapped file.
pub const MIN_SHORT_COPY_LEN: usize = 256 << 10;

/// No shorter D2H copy is staged as part of a run. The driver's DMA and busway's both end before the
/// bytes are copied out, which leaves too little to gain.
const MIN_RUN_DOWNLOAD_LEN: usize = 512 << 10;

/// The shortest copy that is ever staged.
pub fn min_staged_len(is_upload: bool, is_in_run: bool) -> usize {
    match (is_in_run, is_upload) {
        (false, _) => MIN_COPY_LEN,
        (true, true) => MIN_SHORT_COPY_LEN,
        (true, false) => MIN_RUN_DOWNLOAD_LEN,
    }
}

/// A longer copy leaves sleeping workers time to wake, and so gains nothing from being in a run.
pub const MAX_RUN_COPY_LEN: usize = 4 << 20;

/// A copy continues a run if it starts this many nanoseconds or fewer after the last one returned.
pub const MAX_RUN_GAP_NS: u64 = 100_000;

/// Waking the workers for a run pays from this many bytes. A run is staged from its second copy if the
/// last two runs were this long.
pub const MIN_RUN_LEN: usize = 2 << 20;

/// Any other run is staged from this many bytes on, when the wake-up has become cheap beside it.
pub const MIN_UNFORESEEN_RUN_LEN: usize = 6 << 20;

/// No shorter `memcpy` is split among threads, since it would end before they have woken.
pub const MIN_MEMCPY_LEN: usize = 2 << 20;

/// The driver buffers an asynchronous H2D copy up to this size, and returns without waiting for its
/// stream. Version 580 blocks from one byte more.
pub const MAX_BUFFERED_LEN: usize = 2 << 20;

/// A mapped file is pinned in chunks of this size. Each takes about a millisecond to pin, and a DMA
/// cannot span two.
pub const FILE_CHUNK: usize = 32 << 20;

/// No smaller pinned allocation is made by busway.
pub const MIN_PINNED_ALLOCATION: usize = 8 << 20;
