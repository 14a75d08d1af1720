//! The pinned ring buffer that copies are staged through.

use std::mem;

use busway_cuda::{Context, Event, PinnedMapping, StreamRef};
use busway_host::{Mapping, fork, workers::Workers};

use super::{
    budget::{Budget, RingKind},
    copy::StagedCopy,
    in_flight::InFlightDmas,
};
use crate::{
    Bypass, Direction,
    plan::{self, CHUNK, FIRST_RING, SMALL_RING},
};

/// A ring is pinned only as far as copies have needed it, in multiples of [`CHUNK`], which no DMA spans.
pub struct Ring {
    kind: RingKind,
    memory: PinnedMapping,
    capacity: usize,
    /// How much of the ring the current copy cycles through.
    active_len: usize,
    /// Where in that part the current copy starts.
    origin: usize,
    /// Where the last download ended. The next starts there, away from what the workers' caches hold.
    downloaded: usize,
    /// Bytes of all the copies so far.
    total_staged: usize,
    pub usage: Usage,
    /// The last copy's [`chain_key`] and its DMAs, if another copy may be chained behind it.
    pub pending: Option<(usize, InFlightDmas)>,
}

/// Whether the GPU may be using a ring.
pub enum Usage {
    Idle,
    Until(Event),
    /// Until the [`pending`](Ring::pending) DMAs are complete.
    Chained,
    /// A copy is under way, or one failed so badly that no event could be recorded behind it.
    Unknown,
}

/// Copies chain only where the later one waits for the earlier anyway: on one stream, or across the
/// legacy and the per-thread stream, which wait for each other.
pub fn chain_key(stream: StreamRef<'_>) -> usize {
    (if stream == StreamRef::PER_THREAD { StreamRef::LEGACY } else { stream }).as_raw() as usize
}

impl Ring {
    pub fn new(
        context: Context,
        workers: &Workers,
        kind: RingKind,
        gpus: usize,
    ) -> Result<Self, Bypass> {
        let capacity = Budget::of_process().take(kind, gpus).ok_or(Bypass::EngineBusy)?;
        let Some(mapping) = Mapping::new(capacity, workers.node()) else {
            Budget::of_process().give_back(kind, capacity);
            return Err(Bypass::Failure);
        };
        Ok(Self {
            kind,
            // SAFETY: the context is alive during each copy, and unpins the ring if it ends first.
            memory: unsafe { PinnedMapping::new(context, mapping) },
            capacity,
            active_len: 0,
            origin: 0,
            downloaded: 0,
            total_staged: 0,
            usage: Usage::Idle,
            pending: None,
        })
    }

    /// How much of the ring the current copy cycles through.
    pub fn active_len(&self) -> usize {
        self.active_len
    }

    /// Where a copy's byte at `offset` is staged.
    pub fn at(&self, offset: usize) -> *mut u8 {
        self.memory.start().wrapping_add((self.origin + offset) % self.active_len)
    }

    pub fn is_pinned(&self) -> bool {
        self.memory.is_pinned()
    }

    /// Forgets the events if the context has ended, since they ended with it.
    fn notice_reset(&mut self) {
        if fork::is_child() || !self.memory.refresh() {
            mem::forget((mem::replace(&mut self.usage, Usage::Idle), self.pending.take()));
        }
    }

    pub fn is_idle(&mut self) -> bool {
        self.notice_reset();
        let has_finished = match &self.usage {
            Usage::Until(event) => event.is_complete() == Ok(true),
            Usage::Chained => {
                self.pending.as_mut().is_some_and(|pending| pending.1.held() == Ok(0))
            }
            Usage::Idle | Usage::Unknown => false,
        };
        if has_finished {
            self.usage = Usage::Idle;
        }
        matches!(self.usage, Usage::Idle)
    }

    /// Whether the copy can be chained behind the ring's last copy. A small one never has to wait for it.
    pub fn can_chain(&mut self, copy: &impl StagedCopy) -> bool {
        let (is_same_len, active_len) =
            (self.active_len_for(copy) == self.active_len, self.active_len);
        let has_room = |held| copy.len() > SMALL_RING || held + copy.len() <= active_len;
        copy.is_chained()
            && is_same_len
            && self.pending.as_mut().is_some_and(|(stream, dmas)| {
                *stream == chain_key(copy.stream()) && dmas.held().is_ok_and(has_room)
            })
    }

    /// Pinning a byte costs about as much as staging one saves. So the ring grows only to a quarter
    /// of what it has staged, and even a program with a single copy gains.
    fn active_len_for(&self, copy: &impl StagedCopy) -> usize {
        let total_staged = self.total_staged.saturating_add(copy.len());
        let allowed = (total_staged / 4).next_multiple_of(CHUNK).clamp(SMALL_RING, self.capacity);
        let wraps = copy.is_chained() || copy.direction() == Direction::Download;
        let len = if wraps { FIRST_RING } else { copy.len() };
        plan::active_len(copy.direction(), len).min(allowed)
    }

    /// Prepares a ring that is idle, or that [can chain](Self::can_chain) the copy.
    pub fn pin_for(&mut self, copy: &impl StagedCopy, workers: &Workers) -> Result<(), Bypass> {
        self.active_len = self.active_len_for(copy);
        self.total_staged = self.total_staged.saturating_add(copy.len());
        self.origin = 0;
        if copy.direction() == Direction::Download {
            self.origin = self.downloaded % self.active_len;
            self.downloaded = self.origin + copy.len().next_multiple_of(CHUNK);
        }
        let unpinned = self.memory.pinned_len()..self.active_len;
        if !unpinned.is_empty() {
            self.memory.mapping().populate(unpinned, workers);
        }
        Ok(self.memory.pin(self.active_len)?)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.notice_reset();
        if !fork::is_child() && self.memory.unpin().is_ok() {
            Budget::of_process().give_back(self.kind, self.capacity);
        }
    }
}
