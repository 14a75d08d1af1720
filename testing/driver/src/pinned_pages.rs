//! The pages behind a read-only registration of a file.
//!
//! A real DMA reads the pages that were pinned, even once they have left the page cache. The mock cannot
//! hold pages, so it keeps a snapshot for those that the kernel has since unmapped.

use std::{fs::File, os::unix::fs::FileExt, ptr};

use crate::copies::copy_bytes;

const PAGE: usize = 4096;

pub struct PinnedPages {
    start: u64,
    /// A second mapping, whose pages stay present while they are in the page cache.
    live: u64,
    snapshot: Vec<u8>,
}

impl PinnedPages {
    /// `None` unless the range is in a shared mapping.
    pub fn new(start: u64, len: usize) -> Option<Self> {
        // SAFETY: with an old size of zero, this only makes a new mapping.
        let live = unsafe { libc::mremap(start as _, 0, len, libc::MREMAP_MAYMOVE) };
        let live = (live != libc::MAP_FAILED).then_some(live as u64)?;
        let mut snapshot = vec![0; len];
        // Pinning faults the pages into the caller's mapping too.
        [start, live]
            .into_iter()
            .for_each(|from| copy_bytes(snapshot.as_mut_ptr() as u64, from, len));
        Some(Self { start, live, snapshot })
    }

    pub fn read(&self, from: u64, len: usize) -> Vec<u8> {
        let offsets = (from - self.start) as usize..(from - self.start) as usize + len;
        let mut bytes = self.snapshot[offsets.clone()].to_vec();
        let pages = offsets.start / PAGE..offsets.end.div_ceil(PAGE);
        let mut entries = vec![[0; 8]; pages.len()];
        let first = (self.live / PAGE as u64 + pages.start as u64) * 8;
        let map = File::open("/proc/self/pagemap").unwrap();
        map.read_exact_at(entries.as_flattened_mut(), first).unwrap();
        let is_present = |(_, entry): &(usize, [u8; 8])| u64::from_ne_bytes(*entry) >> 63 == 1;
        for (page, _) in pages.zip(entries).filter(is_present) {
            let part = offsets.start.max(page * PAGE)..offsets.end.min((page + 1) * PAGE);
            let to = &mut bytes[part.start - offsets.start..][..part.len()];
            // SAFETY: the page is present in our mapping.
            unsafe {
                ptr::copy((self.live as *const u8).add(part.start), to.as_mut_ptr(), to.len())
            };
        }
        bytes
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.live as _, self.snapshot.len()) };
    }
}
