//! Which parts of a mapping have been uploaded before, and whether pinning more of it would pay.

use std::ops::Range;

use busway_host::KIB;

const GRANULE: usize = 64 * KIB;

/// Pinning this many bytes takes about as long as the driver takes to upload five, and a file that
/// has been uploaded twice is usually uploaded many more times.
const BYTES_PINNED_PER_REPEAT: usize = 16;

pub struct History {
    /// A bit for each granule that an upload has wholly covered.
    uploaded: Vec<u64>,
    /// How many bytes the repeated uploads so far allow to be pinned.
    allowance: usize,
}

impl History {
    pub fn new(len: usize) -> Self {
        Self { uploaded: vec![0; len.div_ceil(64 * GRANULE)], allowance: 0 }
    }

    /// Notes an upload of these offsets, and says whether to pin the `needed` bytes for it.
    pub fn record(&mut self, offsets: Range<usize>, needed: usize) -> bool {
        let granules = offsets.start.div_ceil(GRANULE)..offsets.end / GRANULE;
        let mut repeats = 0;
        for granule in granules.clone() {
            let (word, bit) = (&mut self.uploaded[granule / 64], 1 << (granule % 64));
            repeats += usize::from(*word & bit != 0);
            *word |= bit;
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
    use busway_host::MIB;

    use super::*;

    #[test]
    fn one_pass_pins_nothing_however_it_is_cut() {
        let (mut random, mut start) = (fastrand::Rng::with_seed(1), 0);
        let mut history = History::new(1024 * MIB);
        while start < 1000 * MIB {
            let end = start + random.usize(256 * KIB..9 * MIB);
            assert!(!history.record(start..end, 1));
            start = end;
        }
    }

    #[test]
    fn short_uploads_must_repeat_more_often_than_long_ones() {
        let uploads_until_pinned = |len: usize| {
            let mut history = History::new(64 * MIB);
            (1..).find(|_| history.record(5..5 + len, 32 * MIB))
        };
        assert_eq!(
            [256 * KIB, MIB, 2 * MIB].map(uploads_until_pinned),
            [Some(9), Some(3), Some(2)]
        );
    }
}
