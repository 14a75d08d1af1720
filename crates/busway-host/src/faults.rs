//! Keeps a program's page faults on its own threads.
//!
//! A SIGSEGV or SIGBUS handler expects the thread that made the call: it may leave by `siglongjmp`,
//! or belong to a runtime that knows its threads. So workers get no range that would fault. All of
//! this is safe in a signal handler.

use std::{
    ffi::c_int,
    mem,
    ops::Range,
    ptr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use linux_raw_sys::general::{PAGE_IS_GUARD, PROCFS_IOCTL_MAGIC, page_region, pm_scan_arg};
use rustix::{
    fs::{self, Mode, OFlags},
    io::{self, Errno},
    ioctl::{self, Updater, opcode},
};

use crate::{
    MIB,
    maps::{Area, Maps},
    pages::{self, PAGE},
    workers::{ParallelFor, Workers},
};

/// At most one byte of `/proc/self/maps` is read for this many bytes copied, which costs a quarter of the gain.
const BYTES_COPIED_PER_BYTE_OF_MAPS: usize = 256;

/// Opening the maps takes 15 µs with cold caches. From this size that is negligible, and the maps
/// tell which areas are files, whose pages are slow to look up.
const QUERY_FROM: usize = 64 * MIB;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    WouldFault,
    /// Finding out would take longer than the copy can gain.
    TooCostly,
    /// The process's mappings cannot be read.
    Unknown,
}

/// Checks that workers may touch these ranges, which must not overlap, on the program's behalf.
pub fn check_access<const N: usize>(
    mut ranges: [(Range<usize>, Access); N],
    pool: &Workers,
) -> Result<(), Refusal> {
    if !is_needed() {
        return Ok(());
    }
    ranges.sort_unstable_by_key(|(range, _)| range.start);
    match all_accessible(&ranges, pool) {
        Ok(true) => Ok(()),
        Ok(false) => Err(Refusal::WouldFault),
        Err(Errno::NOBUFS) => Err(Refusal::TooCostly),
        Err(_) => Err(Refusal::Unknown),
    }
}

/// With no handler, a fault ends the process on any thread.
pub fn is_needed() -> bool {
    [libc::SIGSEGV, libc::SIGBUS].into_iter().any(has_handler)
}

/// Asks the kernel, since sanitizers and language runtimes interpose `sigaction`.
fn has_handler(signal: c_int) -> bool {
    let mut action = [0usize; 4];
    // SAFETY: the kernel's `sigaction` is four words, the handler first, and none is installed.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, ptr::null::<u8>(), &mut action, 8) };
    ![libc::SIG_DFL, libc::SIG_IGN].contains(&action[0])
}

fn all_accessible(ranges: &[(Range<usize>, Access)], pool: &Workers) -> io::Result<bool> {
    let len = ranges.iter().map(|(range, _)| range.len()).max().unwrap_or(0);
    let probes_succeed =
        || ranges.iter().all(|(range, access)| is_one_accessible_area(range, *access, pool));
    if len < QUERY_FROM && probes_succeed() {
        return Ok(true);
    }
    let maps = Maps::open(len / BYTES_COPIED_PER_BYTE_OF_MAPS);
    if len >= QUERY_FROM && !maps.as_ref().is_ok_and(Maps::can_query) && probes_succeed() {
        return Ok(true);
    }
    check_each_area(maps?, ranges, pool)
}

/// Whether every area that the ranges touch allows their access. They are sorted by address.
fn check_each_area(
    mut maps: Maps,
    ranges: &[(Range<usize>, Access)],
    pool: &Workers,
) -> io::Result<bool> {
    let mut last = None::<Area>;
    for (range, access) in ranges {
        let mut start = range.start;
        while start < range.end {
            if last.as_ref().is_none_or(|area| area.range.end <= start) {
                last = maps.area_at(start)?;
            }
            let Some(area) = &last else { return Ok(false) };
            let part = start..area.range.end.min(range.end);
            let is_allowed = area.is_readable && (area.is_writable || *access == Access::Read);
            // Asking which pages of a file are resident is slow, and those past its end come last.
            let may_fault = || match area.file.is_some() {
                true => !can_access(part.end - 1, Access::Read) || has_guard_page(&part),
                false => has_faulting_page(&part, pool),
            };
            if !is_allowed || may_fault() {
                return Ok(false);
            }
            start = part.end;
        }
    }
    Ok(true)
}

/// A fast path that avoids parsing `/proc/self/maps`: the first and last pages can be accessed, and
/// those between them are one area that can too. NumPy, for one, splits the first page off.
fn is_one_accessible_area(range: &Range<usize>, access: Access, pool: &Workers) -> bool {
    // One query takes the place of the first four system calls below. A protection key can deny writes alone.
    if Area::by_query(range.start)
        .is_some_and(|area| area.file.is_none() && range.end <= area.range.end)
    {
        return (access == Access::Read || can_access(range.end - 1, access))
            && !has_faulting_page(range, pool);
    }
    let inner = pages::page_start(range.start) + PAGE..pages::page_start(range.end - 1);
    let edges = [range.start, inner.end - 1, range.end - 1];
    if inner.is_empty() || !edges.into_iter().all(|address| can_access(address, access)) {
        return false;
    }
    // SAFETY: it cannot succeed, since the next page is mapped and no move is allowed. The error
    // tells whether the range is within one area.
    unsafe { libc::syscall(libc::SYS_mremap, inner.start, inner.len(), inner.len() + PAGE, 0) };
    last_error() == Some(libc::ENOMEM) && !has_faulting_page(&inner, pool)
}

/// Whether a range within one area has a page that would fault. A protection key applies to all of an
/// area, and `userfaultfd` to all of its missing pages, so one probe is enough. A guard page is
/// never resident.
fn has_faulting_page(range: &Range<usize>, pool: &Workers) -> bool {
    let missing = last_missing(range, pool);
    !can_access(missing.unwrap_or(range.end - 1), Access::Read)
        || (missing.is_some() && has_guard_page(range))
}

/// One thread would add a few percent to a long copy, so the workers share the search.
fn last_missing(range: &Range<usize>, pool: &Workers) -> Option<usize> {
    const PART: usize = 8 * MIB;
    let tail = range.end.saturating_sub(PART).max(range.start);
    // The tail comes first, since an untouched range has a missing page there.
    pages::last_missing(tail..range.end).or_else(|| {
        let last = AtomicUsize::new(0);
        pool.for_each((tail - range.start).div_ceil(PART), &|index| {
            let start = range.start + index * PART;
            last.fetch_max(
                pages::last_missing(start..tail.min(start + PART)).unwrap_or(0),
                Relaxed,
            );
        });
        Some(last.into_inner()).filter(|&page| page != 0)
    })
}

/// Probes the address with a futex call, which returns `EFAULT` and raises no signal.
fn can_access(address: usize, access: Access) -> bool {
    let (operation, argument) = match access {
        Access::Read => (libc::FUTEX_CMP_REQUEUE, 0),
        // It adds zero atomically.
        Access::Write => {
            (libc::FUTEX_WAKE_OP, libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0))
        }
    };
    let (word, operation) = (address & !3, operation | libc::FUTEX_PRIVATE_FLAG);
    // SAFETY: the word keeps its value. At worst a waiter on it wakes early, which futexes allow.
    let result =
        unsafe { libc::syscall(libc::SYS_futex, word, operation, 0, 0usize, word, argument) };
    result >= 0 || last_error() != Some(libc::EFAULT)
}

fn last_error() -> Option<c_int> {
    std::io::Error::last_os_error().raw_os_error()
}

/// Whether `MADV_GUARD_INSTALL` was used in the range. Linux reports that from version 6.15.
fn has_guard_page(range: &Range<usize>) -> bool {
    const SCAN: ioctl::Opcode = opcode::read_write::<pm_scan_arg>(PROCFS_IOCTL_MAGIC, 16);
    let Ok(file) = fs::open(c"/proc/self/pagemap", OFlags::CLOEXEC, Mode::empty()) else {
        return false;
    };
    let mut found = page_region { start: 0, end: 0, categories: 0 };
    // SAFETY: this is the request's type, zeros are valid in it, and `vec` has room for one region.
    let _ = unsafe {
        let mut scan = pm_scan_arg {
            size: size_of::<pm_scan_arg>() as u64,
            start: pages::page_start(range.start) as u64,
            end: range.end as u64,
            vec: &raw mut found as u64,
            vec_len: 1,
            max_pages: 1,
            category_mask: PAGE_IS_GUARD.into(),
            return_mask: PAGE_IS_GUARD.into(),
            ..mem::zeroed()
        };
        ioctl::ioctl(file, Updater::<SCAN, _>::new(&mut scan))
    };
    found.end != 0
}

#[cfg(test)]
mod tests {
    use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

    use super::*;

    fn mapped(len: usize) -> Range<usize> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
        start.map(|start| start as usize..start as usize + len).unwrap()
    }

    #[test]
    fn without_the_maps_any_protected_page_is_found() {
        const LEN: usize = 8 * MIB;
        let pool = Workers::spinning_for(std::time::Duration::ZERO);
        for offset in [0, PAGE, LEN / 2, LEN - 2 * PAGE, LEN - PAGE] {
            let range = mapped(LEN);
            let is_accessible =
                |access| is_one_accessible_area(&(range.start + 9..range.end - 9), access, pool);
            // SAFETY: nothing uses the page.
            let protect =
                |access| unsafe { mm::mprotect((range.start + offset) as _, PAGE, access) };
            assert!(is_accessible(Access::Write) && is_accessible(Access::Read));
            assert!(pages::is_fresh(range.clone()), "the check touched the interior");
            protect(MprotectFlags::READ).unwrap();
            assert!(!is_accessible(Access::Write), "{offset}");
            protect(MprotectFlags::empty()).unwrap();
            assert!(!is_accessible(Access::Read), "{offset}");
        }
    }
}
