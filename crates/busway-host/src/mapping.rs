//! Anonymous memory for DMA, on huge pages.

use std::{ffi::c_void, ops::Range, ptr, slice};

use crate::{
    NumaNode,
    pages::{self, HUGE_PAGE, PAGE},
    shared_pages,
    workers::{ParallelFor, Workers},
};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

#[derive(Debug)]
pub struct Mapping(Range<usize>);

impl Mapping {
    /// Zeroed, not yet backed by pages, on this NUMA node, and not inherited by `fork`.
    pub fn new(len: usize, node: Option<&NumaNode>) -> Option<Self> {
        let is_huge = len >= HUGE_PAGE;
        let (len, access) =
            (len + if is_huge { HUGE_PAGE } else { PAGE }, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new private mapping aliases nothing.
        let address =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) };
        let all = address.map(|address| address as usize..address as usize + len).ok()?;
        if is_huge {
            pages::advise_huge(all.clone());
        }
        // SAFETY: a child never uses it, and `fork` would copy every pinned page.
        let _ = unsafe { mm::madvise(all.start as *mut c_void, len, Advice::LinuxDontFork) };
        if let Some(node) = node {
            node.prefer_for(all.clone());
        }
        let start = if is_huge { all.start.next_multiple_of(HUGE_PAGE) } else { all.start };
        // This unmaps the padding before the aligned start.
        drop(Self(all.start..start));
        Some(Self(start..all.end))
    }

    /// Zeroed, backed by pages, and shared with forked children, as `cuMemHostAlloc`'s memory is.
    /// `None` also means that this pool would be no faster than the driver.
    pub fn shared(len: usize, pool: &Workers) -> Option<Self> {
        let reserved = len.checked_add(2 * HUGE_PAGE)? / PAGE * PAGE;
        // SAFETY: a new private mapping aliases nothing.
        let address = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), reserved, ProtFlags::empty(), MapFlags::PRIVATE)
        };
        let address = address.ok()? as usize;
        let start = address.next_multiple_of(HUGE_PAGE);
        drop(Self(address..start));
        let mut mapping = Self(start..address + reserved);
        mapping.truncate(len);
        // SAFETY: the range is ours, and holds nothing.
        unsafe { shared_pages::fill(mapping.0.clone(), pool) }.then_some(mapping)
    }

    pub fn start(&self) -> usize {
        self.0.start
    }

    /// In bytes, which may be more than was asked for.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Faults in these of its bytes, with every thread.
    pub fn populate(&self, part: Range<usize>, pool: &impl ParallelFor) {
        Self::populate_each(slice::from_ref(self), part, pool);
    }

    /// Faults in these bytes of each. No two threads clear the same huge page.
    pub fn populate_each(mappings: &[Self], part: Range<usize>, pool: &impl ParallelFor) {
        let huge_pages = |mapping: &Self| {
            let (start, end) = (mapping.0.start + part.start, mapping.0.start + part.end);
            let numbers =
                start / HUGE_PAGE..if part.is_empty() { 0 } else { end.div_ceil(HUGE_PAGE) };
            numbers.map(move |at| start.max(at * HUGE_PAGE)..end.min((at + 1) * HUGE_PAGE))
        };
        let pieces = Vec::from_iter(mappings.iter().flat_map(huge_pages));
        pool.for_each(pieces.len(), &|index| pages::populate(pieces[index].clone()));
    }

    /// Gives back the pages after the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        let end = (self.0.start + len).next_multiple_of(PAGE).min(self.0.end);
        drop(Self(end..self.0.end));
        self.0.end = end;
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            // SAFETY: the range is ours, and it is no longer registered with CUDA.
            let _ = unsafe { mm::munmap(self.0.start as *mut c_void, self.0.len()) };
        }
    }
}
