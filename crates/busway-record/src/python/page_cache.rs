//! A copy of the pages that hold a thread's Python frames.

use std::cell::RefCell;

use crate::memory_reader::{Memory, MemoryReader, PAGE, gather, range};

/// Beyond this many pages, reads are not cached.
const MAX_PAGES: usize = 128;

/// A stack mostly stays in the same pages. Copying them in one system call is faster than reading
/// each frame, and leaves the thread less time to change them.
#[derive(Default)]
pub struct PageCache(RefCell<Pages>);

#[derive(Default)]
struct Pages {
    /// Each page's address, and whether it has been read since the last refresh.
    addresses: Vec<(usize, bool)>,
    bytes: Vec<u8>,
}

impl PageCache {
    /// Copies again the pages that have been read since the last call, and drops the others.
    pub fn refresh(&mut self) -> &Self {
        let Pages { addresses, bytes } = self.0.get_mut();
        addresses.retain_mut(|(_, was_read)| std::mem::take(was_read));
        let ranges = Vec::from_iter(addresses.iter().map(|page| range(page.0, PAGE)));
        addresses.truncate(gather(&ranges, bytes) / PAGE);
        self
    }
}

impl Pages {
    fn get(&mut self, address: usize) -> Option<&[u8]> {
        let index = self.addresses.iter().position(|page| page.0 == address).or_else(|| {
            let index = Some(self.addresses.len()).filter(|&len| len < MAX_PAGES)?;
            self.bytes.resize(self.bytes.len().max((index + 1) * PAGE), 0);
            MemoryReader::CHECKED.read_into(address, &mut self.bytes[index * PAGE..][..PAGE])?;
            self.addresses.push((address, false));
            Some(index)
        })?;
        self.addresses[index].1 = true;
        Some(&self.bytes[index * PAGE..][..PAGE])
    }
}

impl Memory for PageCache {
    fn read_into(&self, address: usize, into: &mut [u8]) -> Option<()> {
        let (mut pages, offset) = (self.0.borrow_mut(), address % PAGE);
        match pages.get(address - offset).and_then(|page| page.get(offset..offset + into.len())) {
            Some(bytes) => into.copy_from_slice(bytes),
            None => MemoryReader::CHECKED.read_into(address, into)?,
        }
        Some(())
    }
}
