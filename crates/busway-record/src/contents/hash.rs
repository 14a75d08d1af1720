//! Hashes host memory in pieces, so that many threads can share one buffer.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroU64,
    sync::{
        LazyLock, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use busway_host::{
    hook_guard,
    workers::{ParallelFor, Workers},
};
use twox_hash::XxHash3_64;

use super::scratch;
use crate::memory_reader::{Memory, MemoryReader};

/// A piece is small enough to stay in the core's cache between being copied and being hashed.
const PIECE_SIZE: usize = 128 << 10;
/// The calling thread hashes fewer pieces than this before a worker could wake up.
const MIN_PARALLEL_PIECES: usize = 4;
/// How long an idle worker spins. This is just over the gap between two copies that are too short to
/// wake a worker for.
const WORKER_SPIN: Duration = Duration::from_micros(500);

/// One thread alone hashes no faster than the driver copies, so the work is shared.
static WORKERS: OnceLock<&Workers> = OnceLock::new();

/// XXH3 is fast, but would let someone confirm a guess at the data. So its result is hashed again
/// with SipHash, under a random key that is never saved.
static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);

pub fn start_workers() {
    WORKERS.get_or_init(|| Workers::spinning_for(WORKER_SPIN));
}

/// Rows of host memory. Their hash is that of the same bytes stored contiguously.
#[derive(Clone, Copy)]
pub struct Region {
    pub start: usize,
    pub width: usize,
    pub rows: usize,
    pub pitch: usize,
    pub reader: MemoryReader,
}

impl Region {
    pub fn len(&self) -> usize {
        self.width * self.rows
    }

    /// Returns `None` if any part of the region cannot be read.
    pub fn hash(&self) -> Option<NonZeroU64> {
        let pieces = self.len().div_ceil(PIECE_SIZE);
        let (next, sum, has_failed) =
            (AtomicUsize::new(0), AtomicU64::new(0), AtomicBool::new(false));
        // Each task takes pieces until none is left. With one task for each piece, a worker that is
        // preempted would stall the others once the pool's queue had filled behind its task.
        let hash_pieces = |_task| {
            while let index = next.fetch_add(1, Relaxed)
                && index < pieces
                && !has_failed.load(Relaxed)
            {
                match self.hash_piece(index) {
                    Some(hash) => _ = sum.fetch_add(hash, Relaxed),
                    None => has_failed.store(true, Relaxed),
                }
            }
        };
        // The pool passes a worker's panic on to this thread, once no task is running.
        hook_guard(|| match WORKERS.get().filter(|_| pieces >= MIN_PARALLEL_PIECES) {
            // The pool wakes one worker for every two tasks.
            Some(workers) => workers.for_each(pieces.min(2 * workers.threads()), &hash_pieces),
            None => hash_pieces(0),
        })?;
        let sum = (!has_failed.into_inner()).then_some(sum.into_inner())?;
        NonZeroU64::new(KEY.hash_one((sum, self.len())))
    }

    /// The hash is seeded with the piece's index, so that swapping two pieces changes the sum.
    fn hash_piece(&self, index: usize) -> Option<u64> {
        let hash = |bytes: &[u8]| XxHash3_64::oneshot_with_seed(index as u64, bytes);
        let address = |offset| self.start + offset / self.width * self.pitch + offset % self.width;
        let left_in_row = |offset| self.width - offset % self.width;
        let (mut offset, len) =
            (index * PIECE_SIZE, PIECE_SIZE.min(self.len() - index * PIECE_SIZE));
        if len <= left_in_row(offset)
            && let Some(hash) = self.reader.in_place(address(offset), len, hash)
        {
            return Some(hash);
        }
        scratch::with_buffer(len, |buffer| {
            let mut rest = &mut buffer[..];
            while !rest.is_empty() {
                let part = rest.split_off_mut(..rest.len().min(left_in_row(offset)))?;
                self.reader.read_into(address(offset), part)?;
                offset += part.len();
            }
            Some(hash(buffer))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(bytes: &[u8], width: usize, pitch: usize, reader: MemoryReader) -> Region {
        Region { start: bytes.as_ptr() as usize, width, rows: bytes.len() / pitch, pitch, reader }
    }

    #[test]
    fn only_the_bytes_and_their_order_decide_the_hash() {
        start_workers();
        // SAFETY: every region is a live `Vec`.
        let direct = unsafe { MemoryReader::direct() };
        let contiguous =
            |bytes: &[u8]| region(bytes, bytes.len(), bytes.len(), direct).hash().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..30 {
            let (width, rows) = (random.usize(1..2 * PIECE_SIZE), random.usize(1..12));
            let pitch = width + random.usize(..100);
            let mut padded = vec![0; pitch * rows];
            random.fill(&mut padded);
            let mut bytes: Vec<_> =
                padded.chunks(pitch).flat_map(|row| &row[..width]).copied().collect();
            let expected = contiguous(&bytes);
            for reader in [direct, MemoryReader::CHECKED] {
                assert_eq!(region(&padded, width, pitch, reader).hash(), Some(expected));
            }
            bytes[random.usize(..width * rows)] ^= 1 << random.u8(..8);
            assert_ne!(contiguous(&bytes), expected);
        }
        let pieces = |values: [u8; 2]| values.map(|value| vec![value; PIECE_SIZE]).concat();
        assert_ne!(contiguous(&pieces([1, 2])), contiguous(&pieces([2, 1])));
    }
}
