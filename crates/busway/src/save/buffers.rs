//! The host memory of a snapshot, which is kept pinned from one save to the next.

use std::{
    collections::VecDeque,
    mem, process,
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use busway_cuda::PinnedMapping;
use busway_host::{Mapping, MemoryLimit, NumaNode, ranks_on_this_machine};

use super::{CHUNK, Gpu};
use crate::{Error, Result, shared::Pool};

/// A save that streams has this many buffers: one for each of the writer's threads, and some to fill.
pub const STREAMING: usize = 12;

/// The buffers of earlier saves, with the process that they belong to.
static CACHE: Mutex<(u32, Vec<Buffer>)> = Mutex::new((0, Vec::new()));

/// Room for one chunk.
pub enum Buffer {
    Pageable(Mapping),
    Pinned(PinnedMapping),
}

impl Buffer {
    pub fn start(&self) -> *mut u8 {
        match self {
            Self::Pageable(mapping) => mapping.start() as *mut u8,
            Self::Pinned(mapping) => mapping.start(),
        }
    }

    /// Where pinning fails, the driver stages the copies instead.
    pub fn pinned(self, gpu: &Gpu) -> Self {
        let mut mapping = match self {
            // SAFETY: the context lasts as long as the process.
            Self::Pageable(plain) => unsafe { PinnedMapping::new(gpu.context(), plain).portable() },
            Self::Pinned(mapping) => mapping,
        };
        let _ = mapping.pin(CHUNK);
        Self::Pinned(mapping)
    }
}

/// It does not wait, since a fork may have copied the lock while it was held.
fn cache() -> Option<MutexGuard<'static, (u32, Vec<Buffer>)>> {
    let mut cache = CACHE.try_lock().ok()?;
    if cache.0 != process::id() {
        // A forked child does not inherit the mappings.
        mem::forget(mem::replace(&mut *cache, (process::id(), Vec::new())));
    }
    Some(cache)
}

fn take_cache() -> Vec<Buffer> {
    cache().map(|mut cache| mem::take(&mut cache.1)).unwrap_or_default()
}

/// Frees the buffers that no save is using. Unpinning waits for the GPU.
pub fn empty_cache() {
    drop(take_cache());
}

/// The free buffers of one save.
pub struct Buffers {
    free: Mutex<VecDeque<Buffer>>,
    changed: Condvar,
}

impl Buffers {
    pub fn from_cache() -> Self {
        Self { free: Mutex::new(take_cache().into()), changed: Condvar::new() }
    }

    fn free(&self) -> MutexGuard<'_, VecDeque<Buffer>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Maps the memory that is still needed for `wanted` buffers, or for streaming if that is too much.
    pub fn reserve(&self, wanted: usize, node: Option<&NumaNode>) -> Result<Vec<Mapping>> {
        let held = self.free().len();
        if wanted <= held {
            return Ok(Vec::new());
        }
        let room = MemoryLimit::all().into_iter().flatten().map(|limit| limit.headroom(0)).min();
        // A third stays free for the program, and the job's other ranks are saving too.
        let room = room.map_or(STREAMING, |room| room / 3 * 2 / ranks_on_this_machine() / CHUNK);
        let count = match wanted - held {
            missing if missing <= room => missing,
            _ => STREAMING.min(held + room).max(1).saturating_sub(held),
        };
        let mappings: Vec<_> = (0..count).map_while(|_| Mapping::new(CHUNK, node)).collect();
        if held + mappings.len() == 0 {
            return Err(Error::HostMemory(CHUNK));
        }
        Ok(mappings)
    }

    /// Faults new memory in with every core, which is faster than pinning would.
    pub fn add(&self, mappings: Vec<Mapping>, pool: Pool) {
        let mut mappings = mappings.into_iter();
        while mappings.len() > 0 {
            // One buffer has only a page for each thread, so that all would wait for the slowest.
            let batch: Vec<_> = mappings.by_ref().take(4).collect();
            Mapping::populate_each(&batch, 0..CHUNK, &pool);
            batch.into_iter().for_each(|mapping| self.give_back(Buffer::Pageable(mapping)));
        }
    }

    pub fn give_back(&self, buffer: Buffer) {
        self.free().push_back(buffer);
        self.changed.notify_one();
    }

    /// Returns `None` if none has become free within some milliseconds.
    pub fn take(&self) -> Option<Buffer> {
        let limit = Duration::from_millis(20);
        let waited = self.changed.wait_timeout_while(self.free(), limit, |free| free.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).0.pop_front()
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        if let Some(mut cache) = cache() {
            cache.1.extend(self.free().drain(..));
        }
    }
}
