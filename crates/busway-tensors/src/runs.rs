//! Decides which copies of a thread are staged as part of a run. The hooks and the cost model share it.
//!
//! A short copy ends before a sleeping worker could wake. In a run, workers stay awake between copies.

use crate::thresholds::{MAX_RUN_COPY_LEN, MAX_RUN_GAP_NS, MIN_RUN_LEN, MIN_UNFORESEEN_RUN_LEN};

#[derive(Debug, Clone, Copy, Default)]
pub struct Runs {
    copies: usize,
    len: usize,
    /// The lengths of the last two runs of more than one copy.
    earlier: [usize; 2],
}

impl Runs {
    pub const NONE: Self = Self { copies: 0, len: 0, earlier: [0; 2] };

    /// Notes a pageable copy that starts `gap_ns` after the last returned, and says whether it is in a run.
    pub fn add(&mut self, len: usize, gap_ns: u64) -> bool {
        if gap_ns > MAX_RUN_GAP_NS {
            let earlier = if self.copies > 1 { [self.len, self.earlier[0]] } else { self.earlier };
            *self = Self { earlier, ..Self::NONE };
        }
        (self.copies, self.len) = (self.copies + 1, self.len.saturating_add(len));
        let is_foreseen = self.earlier.iter().all(|&len| len >= MIN_RUN_LEN);
        self.copies > 1
            && len <= MAX_RUN_COPY_LEN
            && (is_foreseen || self.len >= MIN_UNFORESEEN_RUN_LEN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of each run's copies of 256 KiB are staged.
    fn staged<const N: usize>(counts: [usize; N]) -> [usize; N] {
        let mut runs = Runs::NONE;
        let gap = |index| MAX_RUN_GAP_NS + u64::from(index == 0);
        counts.map(|count| (0..count).filter(|&index| runs.add(256 << 10, gap(index))).count())
    }

    #[test]
    fn a_run_is_staged_once_it_is_long_or_likely_to_be() {
        assert_eq!(staged([23, 24, 1, 8, 7, 7]), [0, 1, 0, 7, 6, 0]);
        assert_eq!(staged([3, 3, 3, 100, 3]), [0, 0, 0, 77, 0]);
    }
}
