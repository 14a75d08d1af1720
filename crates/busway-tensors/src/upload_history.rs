//! Which parts of a mapping have been uploaded before, and whether pinning more of it would pay.
//! The engine and the cost model share it.

use std::{collections::BTreeMap, ops::Range};

const GRANULE: usize = 64 << 10;

/// Pinning this many bytes takes about as long as the driver takes to upload five, and a file that
/// has been uploaded twice is usually uploaded many more times.
const BYTES_PINNED_PER_REPEAT: usize = 16;

/// From this size staging nearly fills the link, so a second upload is not reason enough to pin. Loading
/// a model twice is common.
const PINNED_AT_THIRD_UPLOAD_FROM: usize = 8 << 20;

#[derive(Debug, Default)]
pub struct UploadHistory {
    /// For each 64 granules, the bits of those that uploads have wholly covered once, and twice.
    uploaded: BTreeMap<usize, [u64; 2]>,
    /// How many bytes the repeated uploads so far allow to be pinned.
    allowance: usize,
}

impl UploadHistory {
    /// Notes an upload of these offsets, and says whether to pin the `needed` bytes for it.
    pub fn record(&mut self, offsets: Range<usize>, needed: usize) -> bool {
        let granules = offsets.start.div_ceil(GRANULE)..offsets.end / GRANULE;
        let mut repeats = 0;
        for index in granules.start / 64..granules.end.div_ceil(64) {
            let below = |granule: usize| (1u128 << granule.saturating_sub(64 * index).min(64)) - 1;
            let bits = (below(granules.end) & !below(granules.start)) as u64;
            let [once, twice] = self.uploaded.entry(index).or_default();
            let earlier = if offsets.len() < PINNED_AT_THIRD_UPLOAD_FROM { *once } else { *twice };
            repeats += (earlier & bits).count_ones() as usize;
            (*once, *twice) = (*once | bits, *twice | (*once & bits));
        }
        if 2 * repeats <= granules.len() {
            return false;
        }
        self.allowance += offsets.len() * BYTES_PINNED_PER_REPEAT;
        let is_due = self.allowance >= needed;
        // What is left over must not pin a part of the file that has become unprofitable since.
        self.allowance = if is_due { 0 } else { self.allowance };
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: usize = 1 << 10;
    const MIB: usize = 1 << 20;

    #[test]
    fn one_pass_pins_nothing_however_it_is_cut() {
        let (mut random, mut start) = (fastrand::Rng::with_seed(1), 0);
        let mut history = UploadHistory::default();
        while start < 1000 * MIB {
            let end = start + random.usize(256 * KIB..9 * MIB);
            assert!(!history.record(start..end, 1));
            start = end;
        }
    }

    #[test]
    fn very_short_and_very_long_uploads_must_repeat_more_often() {
        let uploads_until_pinned = |len: usize| {
            let mut history = UploadHistory::default();
            (1..).find(|_| history.record(5..5 + len, 32 * MIB))
        };
        assert_eq!(
            [256 * KIB, MIB, 2 * MIB, 8 * MIB].map(uploads_until_pinned),
            [Some(9), Some(3), Some(2), Some(3)]
        );
    }
}
