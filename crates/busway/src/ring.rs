//! The pinned memory that copies are staged through, and the process's budget for it.

use std::{
    ffi::c_void,
    mem::{self, ManuallyDrop},
    sync::{Mutex, MutexGuard, PoisonError},
};

use busway_cuda::{Context, Event, RelaxedCapture, call};

use crate::{
    Bypass, Direction, MIB, Workers,
    mapping::Mapping,
    plan::{self, CHUNK, FIRST_RING, SMALL_RING},
    staging::{Cargo, Flights},
};

const PROCESS_LIMIT: usize = 128 * MIB;

/// Whether a ring is its engine's first, or serves copies that run beside that one's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rank {
    First,
    Extra,
}

#[derive(Debug, Default)]
struct Budget {
    spent: usize,
    first_rings: usize,
}

impl Budget {
    fn of_process() -> MutexGuard<'static, Self> {
        static BUDGET: Mutex<Budget> = Mutex::new(Budget { spent: 0, first_rings: 0 });
        BUDGET.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes a ring's bytes, always leaving a small ring for each GPU that has none.
    fn take(&mut self, rank: Rank, gpus: usize) -> Option<usize> {
        let first_rings = self.first_rings + usize::from(rank == Rank::First);
        let left = PROCESS_LIMIT - self.spent;
        let spare = left.saturating_sub(gpus.saturating_sub(first_rings) * SMALL_RING);
        let size = match rank {
            Rank::First => Some(spare.clamp(SMALL_RING, FIRST_RING)).filter(|&size| size <= left),
            Rank::Extra => Some(SMALL_RING).filter(|&size| size <= spare),
        }?;
        *self = Self { spent: self.spent + size, first_rings };
        Some(size)
    }

    fn give_back(&mut self, rank: Rank, size: usize) {
        self.spent -= size;
        self.first_rings -= usize::from(rank == Rank::First);
    }
}

/// Our own huge pages, registered with the driver only as far as copies have needed them. That is
/// several times cheaper than `cuMemHostAlloc`, and the memory outlives a device reset.
pub struct Ring {
    context: Context,
    rank: Rank,
    mapping: ManuallyDrop<Mapping>,
    capacity: usize,
    /// Where each registration begins. They are multiples of [`CHUNK`], which no DMA crosses.
    registrations: Vec<usize>,
    pinned: usize,
    lap: usize,
    /// Where in the lap the current copy starts.
    origin: usize,
    /// Downloads go on round the ring, away from what the workers' caches still hold.
    downloaded: usize,
    /// Bytes of all the copies so far.
    carried: usize,
    pub usage: Usage,
    /// What the last copy left under way, and on which stream, if another may follow it.
    pub trail: Option<(usize, Flights)>,
}

/// Whether the GPU may be using a ring.
pub enum Usage {
    Idle,
    Until(Event),
    /// During a copy, and after one that failed so badly that its end could not be marked.
    Unknown,
}

impl Ring {
    pub fn new(
        context: Context,
        workers: &Workers,
        rank: Rank,
        gpus: usize,
    ) -> Result<Self, Bypass> {
        let capacity = Budget::of_process().take(rank, gpus).ok_or(Bypass::EngineBusy)?;
        let Some(mapping) = Mapping::new(capacity, workers) else {
            Budget::of_process().give_back(rank, capacity);
            return Err(Bypass::Failure);
        };
        Ok(Self {
            context,
            rank,
            mapping: ManuallyDrop::new(mapping),
            capacity,
            registrations: Vec::new(),
            pinned: 0,
            lap: 0,
            origin: 0,
            downloaded: 0,
            carried: 0,
            usage: Usage::Idle,
            trail: None,
        })
    }

    /// How much of the ring the current copy goes round.
    pub fn lap(&self) -> usize {
        self.lap
    }

    /// Where a copy's byte at `offset` is staged.
    pub fn at(&self, offset: usize) -> *mut u8 {
        (self.mapping.start() + (self.origin + offset) % self.lap) as *mut u8
    }

    /// Whether the driver may still hold any of the ring; it lets go when the context ends.
    pub fn is_registered(&self) -> bool {
        self.pinned > 0 && self.mapping.is_registered()
    }

    /// Starts afresh if the context has ended, taking the registrations and the event with it.
    fn notice_reset(&mut self) {
        if !self.is_registered() {
            self.registrations.clear();
            self.pinned = 0;
            mem::forget((mem::replace(&mut self.usage, Usage::Idle), self.trail.take()));
        }
    }

    pub fn is_idle(&mut self) -> bool {
        self.notice_reset();
        if matches!(&self.usage, Usage::Until(event) if event.is_complete() == Ok(true))
            && self.trail.as_mut().is_none_or(|trail| trail.1.held() == Ok(0))
        {
            (self.usage, self.trail) = (Usage::Idle, None);
        }
        matches!(self.usage, Usage::Idle)
    }

    /// Whether the cargo can go in behind the ring's last copy. A small one never has to wait for it.
    pub fn can_chain(&mut self, cargo: &impl Cargo) -> bool {
        let (is_same_lap, lap) = (self.lap_for(cargo) == self.lap, self.lap);
        let has_room = |held| cargo.len() > SMALL_RING || held + cargo.len() <= lap;
        cargo.is_chained()
            && is_same_lap
            && self.trail.as_mut().is_some_and(|(stream, flights)| {
                *stream == cargo.stream().as_raw() as usize && flights.held().is_ok_and(has_room)
            })
    }

    /// Pinning a byte costs about what staging one saves, so the ring grows only to a quarter of
    /// what it has carried, and even a lone copy gains.
    fn lap_for(&self, cargo: &impl Cargo) -> usize {
        let carried = self.carried.saturating_add(cargo.len());
        let earned = (carried / 4).next_multiple_of(CHUNK).clamp(SMALL_RING, self.capacity);
        let goes_round = cargo.is_chained() || cargo.direction() == Direction::Download;
        let len = if goes_round { FIRST_RING } else { cargo.len() };
        plan::lap(cargo.direction(), len).min(earned)
    }

    /// Readies a ring that is idle, or that [can chain](Self::can_chain) the cargo.
    pub fn pin_for(&mut self, cargo: &impl Cargo, workers: &Workers) -> Result<(), Bypass> {
        self.lap = self.lap_for(cargo);
        self.carried = self.carried.saturating_add(cargo.len());
        self.origin = 0;
        if cargo.direction() == Direction::Download {
            self.origin = self.downloaded % self.lap;
            self.downloaded = self.origin + cargo.len().next_multiple_of(CHUNK);
        }
        if self.lap <= self.pinned {
            return Ok(());
        }
        self.mapping.populate(self.pinned..self.lap, workers);
        let (start, len) = (self.mapping.start() + self.pinned, self.lap - self.pinned);
        // SAFETY: the range is ours, and stays mapped while it is registered.
        unsafe { call!(cuMemHostRegister_v2(start as *mut c_void, len, 0)) }?;
        self.registrations.push(start);
        self.pinned = self.lap;
        Ok(())
    }

    fn unregister(&self) -> busway_cuda::Result<()> {
        let _guards = (self.context.enter()?, RelaxedCapture::enter()?);
        // SAFETY: we registered each; the driver waits for the GPU before it lets go.
        self.registrations
            .iter()
            .try_for_each(|&start| unsafe { call!(cuMemHostUnregister(start as *mut c_void)) })
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.notice_reset();
        if self.pinned > 0 && self.unregister().is_err() {
            return;
        }
        // SAFETY: neither a worker nor the GPU can reach the mapping now.
        unsafe { ManuallyDrop::drop(&mut self.mapping) };
        Budget::of_process().give_back(self.rank, self.capacity);
    }
}

#[cfg(test)]
mod tests {
    use super::{Rank::*, *};

    fn grants(ranks: &[Rank], gpus: usize) -> Vec<usize> {
        let mut budget = Budget::default();
        ranks.iter().map(|&rank| budget.take(rank, gpus).unwrap_or(0) / MIB).collect()
    }

    #[test]
    fn every_gpu_gets_a_ring_within_the_limit() {
        assert_eq!(grants(&[First; 9], 8), [48, 32, 8, 8, 8, 8, 8, 8, 0]);
        assert_eq!(grants(&[First, Extra, Extra, Extra, First, Extra], 8), [48, 8, 8, 8, 8, 0]);
        assert_eq!(grants(&[First, Extra, First, Extra], 2), [48, 8, 48, 8]);
        assert_eq!(grants(&[First; 2], 32), [8, 8]);
    }
}
