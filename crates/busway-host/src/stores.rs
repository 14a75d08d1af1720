//! The inner copy loops, chosen at run time for the processor.

use std::arch::{asm, x86_64::*};

use crate::pages::PAGE;

const LINE: usize = 64;
/// How many pages are read at once. The hardware prefetcher stops at each page's end, so four streams
/// give a quarter more throughput than one.
const STREAMS: usize = 4;
const GROUP: usize = STREAMS * PAGE;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    /// The destination stays in cache.
    Cached,
    /// The destination moves on to the shared cache. The GPU reads a core's own at half the rate or less.
    Shared,
    /// Non-temporal: the destination goes straight to memory, without being read first.
    Streaming,
}

/// # Safety
/// As for `ptr::copy_nonoverlapping`.
pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize, stores: Stores) {
    // SAFETY: passed on from the caller.
    unsafe { copy_unfenced(to, from, len, stores) };
    fence();
}

/// Fills a buffer from many short sources, with the stores that one long copy would use.
pub struct Appender {
    start: *mut u8,
    stores: Stores,
    len: usize,
    demoted: usize,
}

impl Appender {
    pub fn new(start: *mut u8, stores: Stores) -> Self {
        Self { start, stores, len: 0, demoted: 0 }
    }

    /// # Safety
    /// As for [`copy`]. The buffer is not to be used before [`finish`](Self::finish).
    pub unsafe fn append(&mut self, from: *const u8, len: usize) {
        // A short copy would demote its lines before they have been written.
        let demotes_later = self.stores == Stores::Shared && len < GROUP;
        let stores = if demotes_later { Stores::Cached } else { self.stores };
        // SAFETY: passed on from the caller.
        unsafe { copy_unfenced(self.start.add(self.len), from, len, stores) };
        self.len += len;
        match demotes_later {
            true => self.demote_until(self.len.saturating_sub(GROUP) / LINE * LINE),
            false => self.demoted = self.len,
        }
    }

    fn demote_until(&mut self, end: usize) {
        demote(self.start.wrapping_add(self.demoted), end.saturating_sub(self.demoted));
        self.demoted = self.demoted.max(end);
    }

    /// It also fences this thread's other copies.
    pub fn finish(mut self) {
        self.demote_until(self.len);
        fence();
    }
}

/// Other threads and the GPU may not see non-temporal stores before this.
fn fence() {
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() };
}

/// For many short copies that share one fence, by [`Appender::finish`].
///
/// # Safety
/// As for [`copy`], and the caller must fence before anything else uses the destination.
pub unsafe fn copy_unfenced(to: *mut u8, from: *const u8, len: usize, stores: Stores) {
    // SAFETY: the caller guarantees the ranges, and each loop runs only where it is supported.
    unsafe {
        if is_x86_feature_detected!("avx512f") {
            copy_avx512(to, from, len, stores);
        } else if is_x86_feature_detected!("avx") {
            copy_avx(to, from, len, stores);
        } else {
            copy_sse2(to, from, len, stores);
        }
    }
    if stores == Stores::Shared {
        // The loops demote the group before the one that they write.
        demote(to.wrapping_add(len.saturating_sub(GROUP)), len.min(GROUP));
    }
}

/// Starts to load lines into this core's cache. It is a hint, which cannot fault.
#[inline(always)]
pub fn prefetch(start: *const u8, len: usize) {
    for line in (0..len).step_by(LINE).map(|offset| start.wrapping_add(offset)) {
        // SAFETY: it changes no memory.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.cast()) };
    }
}

/// Moves lines from this core's cache to the shared one. It is a hint, which cannot fault, and which
/// processors without it ignore.
#[inline(always)]
pub fn demote(start: *const u8, len: usize) {
    for line in (0..len).step_by(LINE).map(|offset| start.wrapping_add(offset)) {
        // SAFETY: it changes no memory.
        unsafe { asm!("cldemote [{}]", in(reg) line, options(nostack, preserves_flags, readonly)) };
    }
}

/// It avoids `memcpy`, which may be the hook that called us.
unsafe fn move_string(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller guarantees the ranges; the ABI keeps the direction flag clear.
    unsafe {
        asm!("rep movsb", inout("rdi") to => _, inout("rsi") from => _, inout("rcx") len => _,
             options(nostack, preserves_flags));
    }
}

macro_rules! copy_loop {
    ($name:ident, $feature:literal, $vector:ty, $load:ident, $store:ident, $stream:ident) => {
        #[target_feature(enable = $feature)]
        unsafe fn $name(to: *mut u8, from: *const u8, len: usize, stores: Stores) {
            // SAFETY: only called for whole, aligned lines of the destination. Prefetches cannot fault.
            let copy_line = |at: usize| unsafe {
                _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(at + 4 * LINE).cast());
                if stores != Stores::Streaming {
                    let ahead = to.wrapping_add(at + 8 * LINE);
                    asm!("prefetchw [{}]", in(reg) ahead, options(nostack, preserves_flags, readonly));
                }
                for part in 0..LINE / size_of::<$vector>() {
                    let to = to.add(at).cast::<$vector>().add(part);
                    let bytes = $load(from.add(at).cast::<$vector>().add(part));
                    match stores {
                        Stores::Cached | Stores::Shared => $store(to, bytes),
                        Stores::Streaming => $stream(to, bytes),
                    }
                }
                if stores == Stores::Shared {
                    // With a shorter distance, some lines would be demoted before they are written.
                    demote(to.wrapping_add(at).wrapping_sub(GROUP), LINE);
                }
            };
            let head = to.align_offset(LINE).min(len);
            let mut done = head;
            while len - done >= GROUP {
                for offset in (done..done + PAGE).step_by(2 * LINE) {
                    for page in 0..STREAMS {
                        copy_line(offset + page * PAGE);
                        copy_line(offset + page * PAGE + LINE);
                    }
                }
                done += GROUP;
            }
            while len - done >= LINE {
                copy_line(done);
                done += LINE;
            }
            // SAFETY: the unaligned ends are inside the caller's ranges.
            unsafe {
                move_string(to, from, head);
                move_string(to.add(done), from.add(done), len - done);
            }
        }
    };
}

copy_loop!(
    copy_avx512,
    "avx512f",
    __m512i,
    _mm512_loadu_si512,
    _mm512_store_si512,
    _mm512_stream_si512
);
copy_loop!(copy_avx, "avx", __m256i, _mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256);
copy_loop!(copy_sse2, "sse2", __m128i, _mm_loadu_si128, _mm_store_si128, _mm_stream_si128);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_loop_copies_exactly_its_range() {
        let mut loops: Vec<unsafe fn(*mut u8, *const u8, usize, Stores)> = vec![copy_sse2];
        if is_x86_feature_detected!("avx") {
            loops.push(copy_avx);
        }
        if is_x86_feature_detected!("avx512f") {
            loops.push(copy_avx512);
        }
        let mut random = fastrand::Rng::with_seed(1);
        let mut source = vec![0; 70_000];
        random.fill(&mut source);
        for copy in loops {
            for case in 0..400 {
                let len = if case < 200 { case } else { random.usize(..69_000) };
                let (to, from) = (random.usize(..130), random.usize(..130));
                let stores = [Stores::Cached, Stores::Shared, Stores::Streaming][random.usize(..3)];
                let mut actual = vec![0xAA; source.len()];
                let mut expected = actual.clone();
                expected[to..][..len].copy_from_slice(&source[from..][..len]);
                // SAFETY: the line above shows that both ranges are in bounds.
                unsafe { copy(actual[to..].as_mut_ptr(), source[from..].as_ptr(), len, stores) };
                assert!(actual == expected, "{len} bytes from +{from} to +{to}");
            }
        }
    }
}
