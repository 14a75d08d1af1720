//! The pages behind a host range: whether they exist yet, and making them exist quickly.

use std::{ffi::c_void, fs, ops::Range};

use rustix::mm::{self, Advice};

use crate::{Area, MIB};

pub const PAGE: usize = 4096;
pub const HUGE_PAGE: usize = 2 * MIB;

/// Reading `/proc/self/maps` takes about a millisecond, which a shorter copy would not win back.
const MAPS_WORTH_READING: usize = 64 * MIB;

pub fn page_start(address: usize) -> usize {
    address / PAGE * PAGE
}

/// Whether both ends of the range are part of some mapping.
pub fn is_mapped(range: Range<usize>) -> bool {
    // SAFETY: one page needs one byte of output.
    let is_mapped =
        |address| unsafe { libc::mincore(page_start(address) as *mut c_void, 1, &mut 0) } == 0;
    Area::by_query(range.start).is_some_and(|area| range.end <= area.range.end)
        || is_mapped(range.start) && is_mapped(range.end - 1)
}

/// Whether no page of the range has been touched, apart from its ends. Allocators write there, and
/// the check for faults reads there.
pub fn is_fresh(range: Range<usize>) -> bool {
    let interior = (range.start + PAGE).next_multiple_of(HUGE_PAGE)
        ..range.end.saturating_sub(2 * PAGE) / HUGE_PAGE * HUGE_PAGE;
    !interior.is_empty() && last_page(interior, true).is_none()
}

/// The last page of the range that is not in memory.
pub fn last_missing(range: Range<usize>) -> Option<usize> {
    last_page(page_start(range.start)..range.end, false)
}

/// The last page with this residency, or one that is not mapped. The range starts at a page.
fn last_page(range: Range<usize>, is_resident: bool) -> Option<usize> {
    let mut resident = [0u8; 1024];
    let window = resident.len() * PAGE;
    range.clone().step_by(window).rev().find_map(|start| {
        let len = window.min(range.end - start);
        // SAFETY: the buffer has a byte for each page.
        if unsafe { libc::mincore(start as *mut c_void, len, resident.as_mut_ptr()) } != 0 {
            return Some(start);
        }
        let (pages, matches) =
            (&resident[..len.div_ceil(PAGE)], |page: &u8| (page & 1 == 1) == is_resident);
        // Unlike a search, this loop is vectorised.
        pages.iter().fold(false, |any, page| any | matches(page)).then_some(())?;
        Some(start + pages.iter().rposition(matches)? * PAGE)
    })
}

/// Faults the range in, without changing what it holds. Before Linux 5.14 this does nothing, and
/// the copy takes the faults.
pub fn populate(range: Range<usize>) {
    advise(page_start(range.start)..range.end, Advice::LinuxPopulateWrite);
}

/// Asks for huge pages if the fresh range is the whole of an anonymous mapping. Advising a part
/// would split the mapping, and `mremap` fails on a split one.
///
/// # Safety
/// The range must be readable.
pub unsafe fn prefer_huge(range: Range<usize>) {
    // SAFETY: passed on from the caller.
    let mapping = unsafe { malloc_mapping(range.clone()) }.or_else(|| {
        let maps =
            (range.len() >= MAPS_WORTH_READING).then(|| fs::read("/proc/self/maps").ok())??;
        listed_mapping(&String::from_utf8_lossy(&maps), range)
    });
    if let Some(mapping) = mapping {
        advise_huge(mapping);
    }
}

pub fn advise_huge(mapping: Range<usize>) {
    advise(mapping, Advice::LinuxHugepage);
}

fn advise(range: Range<usize>, advice: Advice) {
    // SAFETY: neither advice that we give changes memory's contents.
    let _ = unsafe { mm::madvise(range.start as *mut c_void, range.len(), advice) };
}

/// The mapping that glibc's `malloc` made for exactly this range. The kernel merges neighbouring
/// mappings, so only the chunk's header knows where this one ends. Safe in a signal handler.
///
/// # Safety
/// The range must be readable.
pub unsafe fn malloc_mapping(range: Range<usize>) -> Option<Range<usize>> {
    const IS_MMAPPED: usize = 2;
    let start = page_start(range.start);
    if range.start - start < size_of::<[usize; 2]>() {
        return None;
    }
    // SAFETY: the header is in the range's first page.
    let [previous_size, size] = unsafe { (start as *const [usize; 2]).read_volatile() };
    let end = start.checked_add(size ^ IS_MMAPPED)?;
    let is_exact =
        previous_size == 0 && end % PAGE == 0 && (range.end..=range.end + 2 * PAGE).contains(&end);
    is_exact.then_some(start..end)
}

/// The private anonymous mapping in `maps` that holds the range and little else.
fn listed_mapping(maps: &str, range: Range<usize>) -> Option<Range<usize>> {
    maps.lines().find_map(|line| {
        let (start, rest) = line.split_once('-')?;
        let (end, rest) = rest.split_once(' ')?;
        let mapping =
            usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let is_whole = mapping.start <= range.start
            && range.end <= mapping.end
            && mapping.len() <= range.len() + HUGE_PAGE;
        (is_whole && rest.trim_end() == "rw-p 00000000 00:00 0").then_some(mapping)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range_of(bytes: &[u8]) -> Range<usize> {
        bytes.as_ptr() as usize..bytes.as_ptr() as usize + bytes.len()
    }

    #[test]
    fn one_touched_page_ends_freshness() {
        let mut bytes = vec![0u8; 40 * MIB];
        assert!(is_fresh(range_of(&bytes)));
        bytes[33 * MIB] = 1;
        assert!(!is_fresh(range_of(std::hint::black_box(&bytes))));
    }

    #[test]
    fn only_a_whole_allocation_names_its_mapping() {
        let bytes = vec![0u8; 40 * MIB];
        // SAFETY: each range is part of `bytes`.
        let mapping_of = |part: &[u8]| unsafe { malloc_mapping(range_of(part)) };
        let start = page_start(bytes.as_ptr() as usize);
        assert_eq!(mapping_of(&bytes), Some(start..start + 40 * MIB + PAGE));
        assert_eq!(mapping_of(&bytes[..20 * MIB]), None);
        assert_eq!(mapping_of(&bytes[20 * MIB..]), None);
    }

    #[test]
    fn only_whole_anonymous_mappings_are_listed() {
        let maps = "10000000-18000000 rw-p 00000000 00:00 0 \n\
                    20000000-28000000 rw-p 00000000 00:00 0    [heap]\n\
                    30000000-38000000 rw-s 00000000 00:01 7    /dev/zero (deleted)\n";
        assert_eq!(listed_mapping(maps, 0x1000_0040..0x17ff_f000), Some(0x1000_0000..0x1800_0000));
        assert_eq!(listed_mapping(maps, 0x1000_0000..0x1400_0000), None);
        assert_eq!(listed_mapping(maps, 0x2000_0000..0x2800_0000), None);
        assert_eq!(listed_mapping(maps, 0x3000_0000..0x3800_0000), None);
    }
}
