//! Finds the pages of a private file mapping that a write has replaced with copies.

use std::{fs::File, ops::Range, os::unix::fs::FileExt, sync::OnceLock};

use crate::pages::PAGE;

/// The bits of a page's entry in `/proc/self/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_FILE: u64 = 1 << 61;

/// Whether each page of the range is still the file's own. It is never called in a forked child.
pub fn are_unwritten(range: &Range<usize>) -> bool {
    static PAGE_MAP: OnceLock<Option<File>> = OnceLock::new();
    let Some(map) = PAGE_MAP.get_or_init(|| File::open("/proc/self/pagemap").ok()) else {
        return false;
    };
    let mut entries = [[0; size_of::<u64>()]; 512];
    let (pages, window) = (range.start / PAGE..range.end.div_ceil(PAGE), entries.len());
    let is_copy = |entry: u64| entry & (PRESENT | SWAPPED) != 0 && entry & OF_FILE == 0;
    pages.clone().step_by(window).all(|first| {
        let entries = &mut entries[..window.min(pages.end - first)];
        map.read_exact_at(entries.as_flattened_mut(), (first * size_of::<u64>()) as u64).is_ok()
            && !entries.iter().copied().map(u64::from_ne_bytes).any(is_copy)
    })
}
