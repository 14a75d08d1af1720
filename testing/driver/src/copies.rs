//! The copy functions, which block in the same cases as the real driver's.

use std::{
    ptr, slice,
    sync::{Arc, atomic::Ordering::SeqCst},
    thread,
    time::Duration,
};

use busway_cuda::sys::*;

use crate::{
    abi::{CuResult, INVALID_VALUE, write_out},
    allocation::{DEVICE_BIT, Kind},
    cupti::{self, MemoryKind},
    faults,
    settings::setting,
    state::state,
    stream_thread::Work,
    streams::{self, LEGACY, PER_THREAD},
};

/// An `Async` H2D copy up to this size is buffered immediately, and does not wait for its stream.
pub fn max_buffered_len() -> usize {
    setting("BUFFERED").unwrap_or(2 << 20)
}

pub fn memory_kind(start: u64, len: usize) -> CuResult<MemoryKind> {
    let state = state();
    let Some(mut allocation) = state.allocation_at(start) else {
        return if start == 0 || start & DEVICE_BIT != 0 {
            Err(INVALID_VALUE)
        } else {
            Ok(MemoryKind::Pageable)
        };
    };
    while allocation.end() < start + len as u64 {
        // A copy may span only the adjacent mappings of a reservation.
        let is_contiguous =
            |kind| matches!((allocation.kind, kind), (Kind::Mapped(_), Kind::Mapped(_)));
        allocation = state
            .allocation_at(allocation.end())
            .filter(|next| is_contiguous(next.kind))
            .ok_or(INVALID_VALUE)?;
    }
    Ok(if allocation.is_pinned() { MemoryKind::Pinned } else { MemoryKind::Device })
}

/// Copies from the end, so that a reader that starts too early sees stale bytes. The pieces are too
/// small for busway's `memcpy` hook, which a real DMA would never go through.
pub fn copy_bytes(to: u64, from: u64, len: usize) {
    const PIECE_SIZE: usize = 256 << 10;
    let (to, from) = ((to & !DEVICE_BIT) as *mut u8, (from & !DEVICE_BIT) as *const u8);
    for offset in (0..len).step_by(PIECE_SIZE).rev() {
        // SAFETY: the program keeps both ranges valid until its stream has run the copy.
        unsafe { ptr::copy(from.add(offset), to.add(offset), PIECE_SIZE.min(len - offset)) };
    }
}

fn dma(to: u64, from: u64, len: usize, is_corrupt: bool) -> Work {
    let pages = state().allocation_at(from).and_then(|source| source.pages.clone());
    Arc::new(move || {
        faults::wait_while_held();
        if let Some(delay) = setting("FILE_DELAY").filter(|_| pages.is_some()) {
            thread::sleep(Duration::from_millis(delay as u64));
        }
        let pinned = pages.as_ref().map(|pages| pages.read(from, len));
        copy_bytes(to, pinned.as_ref().map_or(from, |bytes| bytes.as_ptr() as u64), len);
        faults::after_dma();
        if is_corrupt {
            // SAFETY: the byte is inside the destination.
            unsafe { *((to & !DEVICE_BIT) as *mut u8).add(len / 2) ^= 1 };
        }
    })
}

/// If `stream` is `None`, the copy is a blocking one on the `default` stream.
fn copy(to: u64, from: u64, len: usize, stream: Option<CUstream>, default: CUstream) -> CuResult {
    if len == 0 {
        return Ok(());
    }
    let kinds = [memory_kind(to, len)?, memory_kind(from, len)?];
    let on = stream.filter(|stream| !stream.is_null()).unwrap_or(default);
    if stream.is_some()
        && kinds == [MemoryKind::Device, MemoryKind::Pageable]
        && len <= max_buffered_len()
        && !streams::is_capturing(on)?
    {
        let mut staged = vec![0u8; len];
        copy_bytes(staged.as_mut_ptr() as u64, from, len);
        let work = Arc::new(move || dma(to, staged.as_ptr() as u64, len, false)());
        return streams::enqueue(on, Some(cupti::copy(kinds, len, on, work))).map(drop);
    }
    let is_corrupt = kinds.contains(&MemoryKind::Pinned)
        && (faults::CORRUPT_NEXT_DMA.swap(false, SeqCst) || setting("BAD_LINK").is_some());
    let done =
        streams::enqueue(on, Some(cupti::copy(kinds, len, on, dma(to, from, len, is_corrupt))))?;
    let queues_download = kinds[0] == MemoryKind::Pageable && setting("QUEUED_DOWNLOADS").is_some();
    if stream.is_none() || (kinds.contains(&MemoryKind::Pageable) && !queues_download) {
        done.wait();
    }
    Ok(())
}

unsafe fn batch(
    to: *const u64,
    from: *const u64,
    lens: *const usize,
    count: usize,
    stream: CUstream,
) -> CuResult {
    if stream <= LEGACY {
        return Err(INVALID_VALUE);
    }
    // SAFETY: the caller passed arrays of `count` items.
    let (to, from, lens) = unsafe {
        (
            slice::from_raw_parts(to, count),
            slice::from_raw_parts(from, count),
            slice::from_raw_parts(lens, count),
        )
    };
    (0..count).try_for_each(|index| copy(to[index], from[index], lens[index], Some(stream), stream))
}

/// Exports a blocking and an `Async` function, and their variants for the per-thread default
/// stream.
macro_rules! copy_exports {
    ($($blocking:ident $blocking_per_thread:ident $queued:ident $queued_per_thread:ident,)*) => {
        exports! {
            $(
                fn $blocking(to: u64, from: u64, len: usize) { copy(to, from, len, None, LEGACY) }
                fn $blocking_per_thread(to: u64, from: u64, len: usize) { copy(to, from, len, None, PER_THREAD) }
                fn $queued(to: u64, from: u64, len: usize, stream: CUstream) { copy(to, from, len, Some(stream), LEGACY) }
                fn $queued_per_thread(to: u64, from: u64, len: usize, stream: CUstream) { copy(to, from, len, Some(stream), PER_THREAD) }
            )*
            fn cuMemcpyBatchAsync(
                to: *const u64, from: *const u64, lens: *const usize, count: usize,
                _attributes: usize, _starts: usize, _attribute_count: usize, failed_index: *mut usize, stream: CUstream,
            ) {
                write_out(failed_index, usize::MAX).and(batch(to, from, lens, count, stream))
            }
            fn cuMemcpyBatchAsync_v2(
                to: *const u64, from: *const u64, lens: *const usize, count: usize,
                _attributes: usize, _starts: usize, _attribute_count: usize, stream: CUstream,
            ) {
                batch(to, from, lens, count, stream)
            }
            fn cuMemcpyPeerAsync(to: u64, peer: usize, from: u64, context: usize, len: usize, stream: CUstream) {
                let is_corrupt = state().contexts[&context].peers.contains(&peer) && setting("BAD_PEERS").is_some();
                memory_kind(to, len).and(memory_kind(from, len))?;
                streams::enqueue(stream, Some(dma(to, from, len, is_corrupt))).map(drop)
            }
            fn cuMemcpyWithAttributesAsync(to: u64, from: u64, len: usize, _attributes: usize, stream: CUstream) {
                batch(&to, &from, &len, 1, stream)
            }
        }
    };
}

copy_exports! {
    cuMemcpy cuMemcpy_ptds cuMemcpyAsync cuMemcpyAsync_ptsz,
    cuMemcpyHtoD_v2 cuMemcpyHtoD_v2_ptds cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2_ptsz,
    cuMemcpyDtoH_v2 cuMemcpyDtoH_v2_ptds cuMemcpyDtoHAsync_v2 cuMemcpyDtoHAsync_v2_ptsz,
}
