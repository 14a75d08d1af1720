//! What `/proc/self/pagemap` says of a file mapping's pages. It is never read in a forked child.

use std::{fs::File, ops::Range, sync::OnceLock};

use super::descriptor::Descriptor;
use crate::pages::PAGE;

/// The bits of a page's entry.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_FILE: u64 = 1 << 61;

/// Whether no write has replaced a page of a private mapping with a copy.
pub fn are_unwritten(range: &Range<usize>) -> bool {
    all(range, |entry| entry & (PRESENT | SWAPPED) == 0 || entry & OF_FILE != 0)
}

pub fn are_present(range: &Range<usize>) -> bool {
    all(range, |entry| entry & PRESENT != 0)
}

fn all(range: &Range<usize>, holds: impl Fn(u64) -> bool) -> bool {
    static PAGE_MAP: OnceLock<Option<Descriptor>> = OnceLock::new();
    let open = || {
        let file = File::open("/proc/self/pagemap").ok()?;
        Descriptor::new(&file.metadata().ok()?, || Ok(file))
    };
    let Some(map) = PAGE_MAP.get_or_init(open).as_ref().filter(|map| map.status().is_some()) else {
        return false;
    };
    let mut entries = [[0; size_of::<u64>()]; 512];
    let (pages, window) = (range.start / PAGE..range.end.div_ceil(PAGE), entries.len());
    pages.clone().step_by(window).all(|first| {
        let entries = &mut entries[..window.min(pages.end - first)];
        let (len, offset) = (size_of_val(entries), (first * size_of::<u64>()) as u64);
        rustix::io::pread(map.fd(), entries.as_flattened_mut(), offset) == Ok(len)
            && entries.iter().copied().map(u64::from_ne_bytes).all(&holds)
    })
}
