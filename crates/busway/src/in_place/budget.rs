//! How much page cache may be pinned. The kernel cannot reclaim it, so busway has to.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use busway_host::{MIB, MemoryLimit};

/// The bytes of files that this process has pinned.
pub static PINNED: AtomicUsize = AtomicUsize::new(0);

/// The GPU's page tables take a 512th of what is pinned, and may have a quarter of its free memory.
const BYTES_PINNED_PER_FREE_VRAM: usize = 128;

/// Few programs fault in memory faster than this.
const FASTEST_GROWTH: f64 = 16e9;

/// Pinning leaves this much of a limit available, and is undone when less than half of it is.
fn reserve(limit: &MemoryLimit) -> usize {
    (limit.total / 5).max(512 * MIB)
}

/// The least that any limit has beyond this share of its reserve, or `None` if one has less.
fn spare(limits: &[MemoryLimit], reserve_divisor: usize) -> Option<usize> {
    let spare = |limit: &MemoryLimit| {
        limit.headroom(PINNED.load(Relaxed)).checked_sub(reserve(limit) / reserve_divisor)
    };
    limits.iter().map(spare).min()?
}

/// Whether `more` bytes may be pinned, for a program that uploads from `mapped` bytes of files. Files
/// that do not fit in memory need all of the page cache to stay reclaimable.
pub fn may_pin(more: usize, mapped: usize, free_vram: usize) -> bool {
    MemoryLimit::all().is_some_and(|limits| {
        limits.iter().all(|limit| mapped <= limit.available)
            && spare(&limits, 1).is_some_and(|spare| more <= spare)
            && (PINNED.load(Relaxed) + more) / BYTES_PINNED_PER_FREE_VRAM <= free_vram
    })
}

/// The soonest that memory could run short, or `None` if it has.
pub fn time_to_pressure() -> Option<Duration> {
    Some(Duration::from_secs_f64(spare(&MemoryLimit::all()?, 2)? as f64 / FASTEST_GROWTH))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Room {
    Enough,
    /// The allocation would leave memory short unless the pinned files are given back.
    WithoutPinnedFiles,
    TooLittle,
}

/// Whether the program can allocate `len` more bytes of host memory.
pub fn room_for(len: usize) -> Room {
    let (limits, pinned) = (MemoryLimit::all().unwrap_or_default(), PINNED.load(Relaxed));
    let headroom = limits.iter().map(|limit| limit.headroom(pinned)).min();
    match headroom.filter(|headroom| len <= headroom + pinned) {
        None => Room::TooLittle,
        Some(_) if pinned == 0 || spare(&limits, 2) >= Some(len) => Room::Enough,
        Some(_) => Room::WithoutPinnedFiles,
    }
}

/// The most GPU memory that the page tables of the pinned files can be taking.
pub fn page_table_len() -> usize {
    (PINNED.load(Relaxed) / 256).next_multiple_of(2 * MIB)
}
