//! Which route `busway run` would give a program's pageable copies, and what each would cost.
//!
//! The choices are the engine's own. The times are measured, on a host with 16 cores.

use std::collections::{BTreeMap, BTreeSet};

pub use busway_tensors::thresholds::{MAX_BUFFERED_LEN, MIN_SHORT_COPY_LEN};
use busway_tensors::{
    runs::Runs,
    thresholds::{FILE_CHUNK, MIN_PINNED_ALLOCATION, min_staged_len},
    upload_history::UploadHistory,
};

use crate::{
    Rate,
    cost::dma_time,
    trace::{Copy, Direction, FilePosition},
};

/// What staging adds to a DMA's latency when the workers are asleep, and when they are awake.
const STAGING_LATENCY: i64 = 150_000;
const RUN_LATENCY: i64 = 10_000;
/// The share of pinned throughput that staging reaches.
const STAGED_SHARE: f64 = 0.9;
/// The same share for a D2H copy into untouched pages, which must be faulted in.
const STAGED_FRESH_SHARE: f64 = 0.5;
/// The driver's D2H copies are slower than this only into untouched pages.
const DRIVER_FRESH_RATE: Rate = Rate(3.0);
/// How fast the workers of a run fill or empty the ring.
const RUN_RATE: Rate = Rate(35.0);
/// What an upload in place adds to its call, and how fast it pins a file.
const IN_PLACE_LATENCY: i64 = 4_000;
const PINNING_RATE: Rate = Rate(25.0);
/// How fast the driver and busway allocate pinned memory.
const ALLOCATION_RATES: [Rate; 2] = [Rate(3.0), Rate(25.0)];

/// After this many bytes of uploads from unpinned chunks, further such uploads count as staged. That
/// bounds the work for a corrupt trace.
const MAX_FOLLOWED_LEN: usize = 1 << 41;

/// A longer upload from a file counts as staged, which is about as fast.
const MAX_FILE_COPY: usize = 1 << 33;

/// Nanoseconds that a copy takes under `busway run`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cost {
    /// The host's time before the DMA can start.
    pub lead: i64,
    pub duration: i64,
}

#[derive(Debug, Default)]
struct File {
    history: UploadHistory,
    pinned_chunks: BTreeSet<usize>,
}

/// Follows one process's copies.
#[derive(Debug, Default)]
pub struct RunCosts {
    runs_by_thread: BTreeMap<u32, Runs>,
    files: BTreeMap<u32, File>,
    followed_len: usize,
}

impl RunCosts {
    /// Takes the next pageable copy, which took the driver `driver_ns`, and began `gap_ns` after its
    /// thread's last. `None` means that it would be left to the driver.
    pub fn next(
        &mut self,
        copy: Copy,
        driver_ns: i64,
        (thread, gap_ns): (u32, u64),
        pinned: Rate,
    ) -> Option<Cost> {
        let bytes = copy.bytes?;
        let len = usize::try_from(bytes).ok().filter(|&len| len >= MIN_SHORT_COPY_LEN)?;
        let is_in_run = self.runs_by_thread.entry(thread).or_default().add(len, gap_ns);
        let is_upload = copy.direction == Direction::HostToDevice;
        let file = copy.file.filter(|_| is_upload && len <= MAX_FILE_COPY);
        if let Some(newly_pinned) = file.and_then(|position| self.in_place(position, len)) {
            let lead = IN_PLACE_LATENCY + (newly_pinned as f64 / PINNING_RATE.0) as i64;
            return Some(Cost { lead, duration: dma_time(bytes, pinned) });
        }
        if len < min_staged_len(is_upload, is_in_run) {
            return None;
        }
        if is_in_run {
            let (duration, staging) = (dma_time(bytes, pinned), (len as f64 / RUN_RATE.0) as i64);
            return Some(Cost { lead: RUN_LATENCY + staging, duration });
        }
        let is_fresh = copy.direction == Direction::DeviceToHost
            && (bytes as f64) < DRIVER_FRESH_RATE.0 * driver_ns as f64;
        let share = if is_fresh { STAGED_FRESH_SHARE } else { STAGED_SHARE };
        let duration = STAGING_LATENCY + dma_time(bytes, Rate(share * pinned.0));
        Some(Cost { lead: 0, duration })
    }

    /// The bytes that an upload pins, if it is made in place.
    fn in_place(&mut self, position: FilePosition, len: usize) -> Option<usize> {
        let (file, start) =
            (self.files.entry(position.file()).or_default(), position.offset() as usize);
        let chunks = start / FILE_CHUNK..(start + len).div_ceil(FILE_CHUNK);
        let needed =
            chunks.clone().filter(|chunk| !file.pinned_chunks.contains(chunk)).count() * FILE_CHUNK;
        self.followed_len = self.followed_len.saturating_add(if needed > 0 { len } else { 0 });
        (needed == 0
            || (self.followed_len <= MAX_FOLLOWED_LEN
                && file.history.record(start..start + len, needed)))
        .then(|| {
            file.pinned_chunks.extend(chunks);
            needed
        })
    }
}

/// The nanoseconds for a pinned allocation that took the driver `driver_ns`, which tells its size.
pub fn allocation_time(driver_ns: i64) -> i64 {
    let [driver, ours] = ALLOCATION_RATES.map(|rate| rate.0);
    let len = driver_ns as f64 * driver;
    if len >= MIN_PINNED_ALLOCATION as f64 { (len / ours) as i64 } else { driver_ns }
}

#[cfg(test)]
mod tests {
    use busway_tensors::thresholds::MIN_COPY_LEN;

    use super::*;
    use crate::trace::HostMemory;

    const PINNED: Rate = Rate(50.0);
    const AFTER_A_PAUSE: (u32, u64) = (0, u64::MAX);

    fn copy(len: usize, direction: Direction, file: Option<FilePosition>) -> Copy {
        Copy { direction, host: HostMemory::Pageable, bytes: Some(len as u64), hash: None, file }
    }

    #[test]
    fn staging_starts_at_the_engines_threshold_and_is_slower_into_fresh_pages() {
        let time = |len, direction| {
            let cost = RunCosts::default().next(
                copy(len, direction, None),
                1_000_000_000,
                AFTER_A_PAUSE,
                PINNED,
            );
            cost.map(|cost| cost.duration)
        };
        let len = MIN_COPY_LEN;
        assert_eq!(time(len - 1, Direction::HostToDevice), None);
        assert!(time(len, Direction::HostToDevice) > Some(dma_time(len as u64, PINNED)));
        assert!(time(len, Direction::DeviceToHost) > time(len, Direction::HostToDevice));
    }

    #[test]
    fn a_short_copy_gains_in_a_run_or_from_a_file_that_repeats() {
        let gains = |gap, offset_of: fn(u64) -> Option<u64>| {
            let mut costs = RunCosts::default();
            let cost = |index| {
                let file = offset_of(index).and_then(|offset| FilePosition::new(7, offset));
                costs.next(copy(512 << 10, Direction::HostToDevice, file), 1, (0, gap), PINNED)
            };
            Vec::from_iter((0..20).filter_map(cost).map(|cost| cost.lead / 1000))
        };
        assert_eq!(gains(u64::MAX, |_| None), [0; 0]);
        assert_eq!(gains(u64::MAX, |index| Some(index << 19)), [0; 0]);
        assert_eq!(gains(0, |_| None), [24; 9]);
        assert_eq!(gains(u64::MAX, |_| Some(0)), [&[1346][..], &[4; 15]].concat());
    }

    #[test]
    fn only_large_pinned_allocations_are_faster() {
        assert_eq!([1_000_000, 100_000_000].map(allocation_time), [1_000_000, 12_000_000]);
    }
}
