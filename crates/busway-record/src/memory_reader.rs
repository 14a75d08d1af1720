//! Reads this process's memory, either directly or through a system call that cannot fault.

use std::{ptr, slice};

pub const PAGE: usize = 4096;

pub trait Memory {
    fn read_into(&self, address: usize, into: &mut [u8]) -> Option<()>;

    fn bytes(&self, address: usize, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_into(address, &mut bytes).map(|()| bytes)
    }

    /// Reads a struct of `len` bytes, at most 160, and returns a function that gives the word at an
    /// offset.
    fn fields(&self, address: usize, len: usize) -> Option<impl Fn(usize) -> usize> {
        let mut bytes = [0; 168];
        self.read_into(address, &mut bytes[..len])?;
        Some(move |offset: usize| {
            bytes[offset..].first_chunk().map_or(0, |word| usize::from_ne_bytes(*word))
        })
    }

    fn word(&self, address: usize) -> Option<usize> {
        let mut bytes = [0; 8];
        self.read_into(address, &mut bytes).map(|()| usize::from_ne_bytes(bytes))
    }
}

#[derive(Clone, Copy)]
pub struct MemoryReader {
    is_direct: bool,
}

impl MemoryReader {
    /// Reads with `process_vm_readv`, which takes about a microsecond and fails on a bad address.
    pub const CHECKED: Self = Self { is_direct: false };

    /// # Safety
    /// Every range that is read must be mapped.
    pub const unsafe fn direct() -> Self {
        Self { is_direct: true }
    }

    /// Passes the range to `read` without copying it. Returns `None` unless this is a direct
    /// reader.
    pub fn in_place<T>(self, address: usize, len: usize, read: impl Fn(&[u8]) -> T) -> Option<T> {
        // SAFETY: the caller of `direct` guarantees the range.
        (self.is_direct && address >= PAGE)
            .then(|| read(unsafe { slice::from_raw_parts(address as *const u8, len) }))
    }
}

impl Memory for MemoryReader {
    fn read_into(&self, address: usize, into: &mut [u8]) -> Option<()> {
        let len = into.len();
        if address < PAGE {
            return None;
        }
        if self.is_direct {
            // SAFETY: `into` holds `len` bytes, and the caller of `direct` guarantees the source.
            unsafe { ptr::copy(address as _, into.as_mut_ptr(), len) };
            return Some(());
        }
        (gather(&[range(address, len)], into) == len).then_some(())
    }
}

pub fn range(address: usize, len: usize) -> libc::iovec {
    libc::iovec { iov_base: address as _, iov_len: len }
}

/// Copies the ranges in one system call, up to the first page that is not mapped. Returns how many
/// bytes that was.
pub fn gather(ranges: &[libc::iovec], into: &mut [u8]) -> usize {
    let (to, count) = (range(into.as_mut_ptr() as usize, into.len()), ranges.len() as _);
    // SAFETY: only `into` is written, and the kernel checks the sources.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, ranges.as_ptr(), count, 0) };
    read.max(0) as usize
}
