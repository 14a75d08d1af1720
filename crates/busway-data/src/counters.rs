//! What a GPU's hardware counted while one launch ran.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// The unit in which L2 is read and written, in bytes.
pub const SECTOR: u64 = 32;

/// Recordings store counters by position, so the order must not change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counter {
    /// These four count the sectors that the kernel requested from L2, by the memory that holds
    /// them.
    SystemLoads,
    SystemStores,
    DeviceLoads,
    DeviceStores,
    /// These two are the bytes that passed between L2 and device memory.
    DramRead,
    DramWritten,
    /// The duration of the counted range, which is a little longer than its kernel.
    Nanoseconds,
    /// These three count L2 requests, of one to four sectors each. They exist from Hopper on.
    SystemRequests,
    DeviceLoadRequests,
    DeviceLoadHits,
    /// Loads from global memory, each by a warp of 32 threads.
    WarpLoads,
}

/// A counter is `None` if the GPU lacks it, or cannot collect it in the same pass as the others.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts([Option<u64>; Counter::WarpLoads as usize + 1]);

impl Counts {
    /// The sum has only the counters that both sides have.
    pub fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| Some(self.0[index]?.saturating_add(other.0[index]?))))
    }
}

impl Index<Counter> for Counts {
    type Output = Option<u64>;

    fn index(&self, counter: Counter) -> &Option<u64> {
        &self.0[counter as usize]
    }
}

impl IndexMut<Counter> for Counts {
    fn index_mut(&mut self, counter: Counter) -> &mut Option<u64> {
        &mut self.0[counter as usize]
    }
}

impl FromIterator<(Counter, u64)> for Counts {
    fn from_iter<I: IntoIterator<Item = (Counter, u64)>>(values: I) -> Self {
        let mut counts = Self::default();
        values.into_iter().for_each(|(counter, value)| counts[counter] = Some(value));
        counts
    }
}

/// The bytes that a process had allocated or pinned so far, freed or not. A kernel that reads more
/// than that reads some of it twice.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Allocated {
    pub system: u64,
    pub device: u64,
}
