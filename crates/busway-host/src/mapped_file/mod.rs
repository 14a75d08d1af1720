//! A second mapping of a file that the program has mapped, and proof that the two hold the same bytes.
//!
//! Both map the same page cache, so an ordinary write shows in both. But pinned pages stay behind when
//! a truncation, a hole or a direct write takes them out of the cache. Each of those changes the file's
//! change time (ctime), which no program can set.

mod descriptor;
mod file;
mod file_system;
mod lookups;
mod page_map;

use std::{ffi::c_void, fs, io::IoSliceMut, ops::Range, os::fd::AsRawFd, path::PathBuf, ptr};

pub use file_system::note_process_start;
pub use lookups::{Lookup, Lookups, contains, may_be_in_file};
use rustix::{
    io::{self, Errno, ReadWriteFlags},
    mm::{self, Advice, MapFlags, ProtFlags},
};

use self::file::OpenFile;
use crate::{Area, AreaFile, pages::PAGE};

/// Why a file cannot be mapped a second time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// It is no regular file, or it cannot be opened.
    Unreachable,
    /// Its file system can drop pages without changing the ctime.
    FileSystem,
    /// It has changed so recently that a further change might not show.
    Changing,
}

#[derive(Debug)]
pub struct MappedFile {
    file: OpenFile,
    /// The program's addresses, without any pages past the file's end.
    range: Range<usize>,
    identity: AreaFile,
    /// Where our mapping of that range starts.
    alias: usize,
    /// Whether a direct write may have been under way when the file was opened. It would drop pages
    /// later with no new ctime, and out of our mapping too. So they stay mapped, to show that.
    watches_pages: bool,
}

/// The link in `/proc` to an area's file.
fn link_to(area: &Area) -> PathBuf {
    format!("/proc/self/map_files/{:x}-{:x}", area.range.start, area.range.end).into()
}

/// Whether an area's file is of a kind that can be opened.
pub fn qualifies(area: &Area) -> bool {
    file::find(&link_to(area)).is_ok()
}

impl MappedFile {
    /// `owner` is as for [`take_lease`](Self::take_lease).
    pub fn open(area: &Area, owner: Option<i32>) -> Result<Self, Refusal> {
        let identity = area.file.ok_or(Refusal::Unreachable)?;
        let file = OpenFile::behind(&link_to(area))?;
        let offset = area.range.start.wrapping_sub(identity.base);
        let len = area.range.len().min(file.len().next_multiple_of(PAGE).saturating_sub(offset));
        // SAFETY: a new mapping aliases no Rust value, and a child never uses it.
        let alias = unsafe {
            let (access, flags) = (ProtFlags::READ, MapFlags::SHARED);
            let alias = mm::mmap(ptr::null_mut(), len, access, flags, file.fd(), offset as u64);
            let alias = alias.map_err(|_| Refusal::Unreachable)?;
            let _ = mm::madvise(alias, len, Advice::LinuxDontFork);
            alias as usize
        };
        let (range, watches_pages) =
            (area.range.start..area.range.start + len, !file.has_no_change_under_way(owner));
        let mapped = Self { file, range, identity, alias, watches_pages };
        // The path may lead to another file by now. `stat` would not do, since some file systems give
        // it other numbers than the maps.
        let ours = Area::at(alias).and_then(|area| area.file);
        let is_same = ours.is_some_and(|ours| AreaFile { base: identity.base, ..ours } == identity);
        is_same.then_some(mapped).ok_or(Refusal::Unreachable)
    }

    /// The program's addresses that have an alias.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Our address for one of the program's.
    pub fn alias(&self, address: usize) -> *mut u8 {
        (self.alias + (address - self.range.start)) as *mut u8
    }

    /// Whether the file's pages are still those that it had when it was opened.
    pub fn is_unchanged(&self) -> bool {
        self.file.is_unchanged()
    }

    /// Whether a pinned range's pages are still in the page cache, given that the file is unchanged.
    pub fn has_kept(&self, range: &Range<usize>) -> bool {
        let start = self.alias(range.start) as usize;
        !self.watches_pages || page_map::are_present(&(start..start + range.len()))
    }

    /// Whether reading this range would now give the program the file's own bytes, at the same offsets
    /// as when it was opened.
    pub fn is_mapped_at(&self, range: &Range<usize>) -> bool {
        Area::at(range.start).is_some_and(|area| {
            area.file == Some(self.identity)
                && area.is_readable
                && range.end <= area.range.end
                && (self.file.has_unique_inode() || self.has_path_of(&area))
                && (area.is_shared || page_map::are_unwritten(range))
        })
    }

    fn has_path_of(&self, area: &Area) -> bool {
        let ours = fs::read_link(format!("/proc/self/fd/{}", self.file.fd().as_raw_fd()));
        matches!((ours, fs::read_link(link_to(area))), (Ok(ours), Ok(theirs)) if ours == theirs)
    }

    /// Whether the page cache holds at least seven eighths of a range, which starts at a page.
    pub fn is_mostly_cached(&self, range: &Range<usize>) -> bool {
        let mut pages = vec![0; range.len().div_ceil(PAGE)];
        // SAFETY: the buffer has a byte for each page.
        unsafe { libc::mincore(self.alias(range.start).cast(), range.len(), pages.as_mut_ptr()) };
        8 * pages.iter().filter(|&page| page & 1 == 0).count() <= pages.len()
            && (self.file.is_owned() || self.samples_are_cached(range))
    }

    /// `mincore` calls every page of another user's file cached. A read that may not wait tells the truth.
    fn samples_are_cached(&self, range: &Range<usize>) -> bool {
        const SAMPLES: usize = 16;
        let is_missing = |index: &usize| {
            let offset =
                (range.start + range.len() / SAMPLES * index).wrapping_sub(self.identity.base);
            let (mut byte, flags) = ([0], ReadWriteFlags::NOWAIT);
            io::preadv2(self.file.fd(), &mut [IoSliceMut::new(&mut byte)], offset as u64, flags)
                == Err(Errno::AGAIN)
        };
        8 * (0..SAMPLES).filter(is_missing).count() <= SAMPLES
    }

    /// Takes a range's pages out of our mapping, so that the resident size does not count them twice.
    /// Pinned pages stay pinned.
    pub fn unmap_pages(&self, range: &Range<usize>) {
        if self.watches_pages {
            return;
        }
        // SAFETY: the pages belong to the file, which keeps their contents.
        let _ = unsafe {
            mm::madvise(self.alias(range.start).cast(), range.len(), Advice::LinuxDontNeed)
        };
    }

    /// Takes a read lease, which proves that no process can write to the file, and makes any that opens
    /// it for writing wait until [`end_lease`](Self::end_lease). The thread `owner` gets a SIGIO
    /// then, and must block it.
    pub fn take_lease(&self, owner: i32) -> bool {
        self.file.take_lease(owner)
    }

    /// Whether the lease is held, with no writer waiting for it.
    pub fn has_lease(&self) -> bool {
        self.file.has_lease()
    }

    pub fn end_lease(&self) {
        self.file.end_lease();
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        self.end_lease();
        // SAFETY: the mapping is ours.
        let _ = unsafe { mm::munmap(self.alias as *mut c_void, self.range.len()) };
    }
}

#[cfg(test)]
mod tests {
    use std::{thread, time::Duration};

    use super::*;

    /// The end of a direct write unmaps pages just as `MADV_DONTNEED` does.
    #[test]
    fn pages_are_watched_if_a_write_may_be_under_way() {
        let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
        file.as_file().set_len(4 * PAGE as u64).unwrap();
        thread::sleep(Duration::from_millis(300));
        // SAFETY: the mapping is new, and both it and its alias are within the file.
        unsafe {
            let start =
                mm::mmap(ptr::null_mut(), 4 * PAGE, ProtFlags::READ, MapFlags::SHARED, &file, 0);
            let area = Area::at(start.unwrap() as usize).unwrap();
            let mapped = MappedFile::open(&area, Some(libc::getpid())).unwrap();
            let (range, alias) = (mapped.range(), mapped.alias(area.range.start));
            (0..4).for_each(|page| _ = alias.add(page * PAGE).read_volatile());
            mapped.unmap_pages(&range);
            assert!(mapped.has_kept(&range));
            mm::madvise(alias.add(2 * PAGE).cast(), PAGE, Advice::LinuxDontNeed).unwrap();
            assert!(mapped.is_unchanged() && !mapped.has_kept(&range));
        }
    }
}
