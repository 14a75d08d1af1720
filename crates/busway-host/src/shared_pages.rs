//! Gives shared anonymous memory its pages quickly, on every thread.
//!
//! Most systems deny such memory huge pages at a fault, but `MADV_COLLAPSE` (Linux 6.1) still makes
//! them. They are five times as fast to fault in, and twice as fast to pin.

use std::{
    ffi::{c_int, c_void},
    io,
    ops::Range,
    sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use linux_raw_sys::general::MADV_COLLAPSE;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{
    numa,
    pages::{self, HUGE_PAGE},
    workers::{ParallelFor, Workers},
};

/// A collapse that takes longer has had to compact memory, and small pages would have been faster.
const SLOW_COLLAPSE: Duration = Duration::from_millis(5);

/// Collapsing ends once this many more collapses have been slow or have failed than have been fast.
const MAX_SETBACKS: isize = 32;

static CAN_COLLAPSE: AtomicBool = AtomicBool::new(true);

/// Maps and populates the range. Returns false if that fails, or if it would gain nothing over
/// leaving the faults to the driver.
///
/// # Safety
/// The range must start at a huge page, and be a reservation of the caller's that holds nothing.
pub unsafe fn fill(range: Range<usize>, pool: &Workers) -> bool {
    if pool.threads() == 1 && !CAN_COLLAPSE.load(Relaxed) {
        return false;
    }
    // Each mapping is a file with one lock for all of its pages, so each thread gets its own.
    let segment = range.len().div_ceil(pool.threads()).next_multiple_of(HUGE_PAGE);
    let part = |start: usize, len: usize| start..range.end.min(start + len);
    let map = |start: usize| {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: passed on from the caller.
        unsafe { mm::mmap_anonymous(start as _, part(start, segment).len(), access, flags) }.is_ok()
    };
    if !range.clone().step_by(segment).all(map) {
        return false;
    }
    pages::advise_huge(range.clone());
    numa::apply_own_policy(range.clone());
    let (segments, setbacks) = (range.len().div_ceil(segment), AtomicIsize::new(0));
    pool.for_each(segments * (segment / HUGE_PAGE), &|index| {
        let start = range.start + index % segments * segment + index / segments * HUGE_PAGE;
        let page = part(start, HUGE_PAGE);
        if page.len() == HUGE_PAGE
            && CAN_COLLAPSE.load(Relaxed)
            && setbacks.load(Relaxed) < MAX_SETBACKS
        {
            setbacks.fetch_add(if collapses_quickly(start) { -1 } else { 1 }, Relaxed);
        }
        if !page.is_empty() {
            pages::populate(page);
        }
    });
    true
}

fn collapses_quickly(start: usize) -> bool {
    let started = Instant::now();
    // The kernel collapses no range that is wholly empty.
    pages::populate(start..start + 1);
    // SAFETY: collapsing changes no contents.
    let result = unsafe { libc::madvise(start as *mut c_void, HUGE_PAGE, MADV_COLLAPSE as c_int) };
    if result != 0 && io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL) {
        CAN_COLLAPSE.store(false, Relaxed);
    }
    result == 0 && started.elapsed() < SLOW_COLLAPSE
}

#[cfg(test)]
mod tests {
    use std::slice;

    use super::*;
    use crate::{Area, MIB, Mapping, pages::PAGE};

    #[test]
    fn every_page_is_there_shared_and_zero() {
        let pool = Workers::spinning_for(Duration::ZERO);
        for len in [2 * MIB, 7 * MIB + 1, 33 * MIB - 5] {
            let mapping = Mapping::shared(len, pool).unwrap();
            let (start, size) = (mapping.start(), mapping.size());
            assert_eq!((start % HUGE_PAGE, size), (0, len.next_multiple_of(PAGE)));
            assert_eq!(pages::last_missing(start..start + size), None);
            assert!(Area::at(start + size - 1).unwrap().is_shared);
            // SAFETY: the mapping is that long.
            let bytes = unsafe { slice::from_raw_parts(start as *const u8, size) };
            assert!(bytes.iter().all(|&byte| byte == 0));
        }
        assert!(Mapping::shared(usize::MAX - 5, pool).is_none());
    }
}
