//! Keeps a program's page faults on its own threads.
//!
//! A SIGSEGV or SIGBUS handler expects the thread that made the call: it may leave by `siglongjmp`,
//! or belong to a runtime that knows its threads. So workers get no range that would fault. All of
//! this is safe in a signal handler.

use std::{ffi::c_int, mem, ops::Range, ptr};

use linux_raw_sys::general::{PAGE_IS_GUARD, PROCFS_IOCTL_MAGIC, page_region, pm_scan_arg};
use rustix::{
    fs::{self, Mode, OFlags},
    io::{self, Errno},
    ioctl::{self, Updater, opcode},
};

use crate::{
    maps::{Area, Maps},
    pages,
};

/// Reading one byte of the maps' text for this many of a copy costs a quarter of what it can gain.
const BYTES_COPIED_PER_BYTE_OF_MAPS: usize = 256;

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
) -> Result<(), Refusal> {
    // With no handler, a fault ends the process on any thread.
    if ![libc::SIGSEGV, libc::SIGBUS].into_iter().any(has_handler) {
        return Ok(());
    }
    ranges.sort_unstable_by_key(|(range, _)| range.start);
    match all_accessible(&ranges) {
        Ok(true) => Ok(()),
        Ok(false) => Err(Refusal::WouldFault),
        Err(Errno::NOBUFS) => Err(Refusal::TooCostly),
        Err(_) => Err(Refusal::Unknown),
    }
}

/// Asks the kernel, since sanitizers and language runtimes interpose `sigaction`.
fn has_handler(signal: c_int) -> bool {
    let mut action = [0usize; 4];
    // SAFETY: the kernel's `sigaction` is four words, the handler first, and none is installed.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, ptr::null::<u8>(), &mut action, 8) };
    ![libc::SIG_DFL, libc::SIG_IGN].contains(&action[0])
}

fn all_accessible(ranges: &[(Range<usize>, Access)]) -> io::Result<bool> {
    let len = ranges.iter().map(|(range, _)| range.len()).max().unwrap_or(0);
    let mut maps = Maps::open(len / BYTES_COPIED_PER_BYTE_OF_MAPS)?;
    let mut last: Option<Area> = None;
    for (range, access) in ranges {
        let mut start = range.start;
        while start < range.end {
            if last.as_ref().is_none_or(|area| area.range.end <= start) {
                last = maps.area_at(start)?;
            }
            let Some(area) = &last else { return Ok(false) };
            let part = start..area.range.end.min(range.end);
            let is_allowed = area.is_readable && (area.is_writable || *access == Access::Read);
            // Pages past a file's end are the last of their area. Guard pages are never resident.
            let may_fault = match area.is_file {
                _ if !is_allowed => true,
                true => !is_readable(part.end - 1) || has_guard_page(&part),
                false => !pages::is_resident(part.clone()) && has_guard_page(&part),
            };
            if may_fault {
                return Ok(false);
            }
            start = part.end;
        }
    }
    Ok(true)
}

/// Has the kernel read the address, which it reports as an error where we would get a signal.
fn is_readable(address: usize) -> bool {
    let (word, compare) = (address & !3, libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG);
    // SAFETY: it only compares the word, and wakes and moves no waiter.
    let result = unsafe { libc::syscall(libc::SYS_futex, word, compare, 0, 0usize, word, 0) };
    result == 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

/// Whether `MADV_GUARD_INSTALL` was used in the range. Linux tells from version 6.15.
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
