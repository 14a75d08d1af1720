//! The limit on the pinned memory of all of a process's rings.

use std::sync::{Mutex, MutexGuard, PoisonError};

use busway_host::MIB;

use crate::plan::{FIRST_RING, SMALL_RING};

const PROCESS_LIMIT: usize = 128 * MIB;

/// Whether a ring is its engine's first, or an extra one for concurrent copies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RingKind {
    First,
    Extra,
}

#[derive(Debug, Default)]
pub struct Budget {
    spent: usize,
    first_rings: usize,
}

impl Budget {
    pub fn of_process() -> MutexGuard<'static, Self> {
        static BUDGET: Mutex<Budget> = Mutex::new(Budget { spent: 0, first_rings: 0 });
        BUDGET.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes a ring's bytes, always leaving a small ring for each GPU that has none.
    pub fn take(&mut self, kind: RingKind, gpus: usize) -> Option<usize> {
        let first_rings = self.first_rings + usize::from(kind == RingKind::First);
        let left = PROCESS_LIMIT - self.spent;
        let spare = left.saturating_sub(gpus.saturating_sub(first_rings) * SMALL_RING);
        let size = match kind {
            RingKind::First => {
                Some(spare.clamp(SMALL_RING, FIRST_RING)).filter(|&size| size <= left)
            }
            RingKind::Extra => Some(SMALL_RING).filter(|&size| size <= spare),
        }?;
        *self = Self { spent: self.spent + size, first_rings };
        Some(size)
    }

    pub fn give_back(&mut self, kind: RingKind, size: usize) {
        self.spent -= size;
        self.first_rings -= usize::from(kind == RingKind::First);
    }
}

#[cfg(test)]
mod tests {
    use super::{RingKind::*, *};

    fn grants(kinds: &[RingKind], gpus: usize) -> Vec<usize> {
        let mut budget = Budget::default();
        kinds.iter().map(|&kind| budget.take(kind, gpus).unwrap_or(0) / MIB).collect()
    }

    #[test]
    fn every_gpu_gets_a_ring_within_the_limit() {
        assert_eq!(grants(&[First; 9], 8), [48, 32, 8, 8, 8, 8, 8, 8, 0]);
        assert_eq!(grants(&[First, Extra, Extra, Extra, First, Extra], 8), [48, 8, 8, 8, 8, 0]);
        assert_eq!(grants(&[First, Extra, First, Extra], 2), [48, 8, 48, 8]);
        assert_eq!(grants(&[First; 2], 32), [8, 8]);
    }
}
