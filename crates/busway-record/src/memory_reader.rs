//! Reads this process's memory, either directly or through a system call that cannot fault.

use std::{ptr, slice};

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

    pub fn read_into(self, address: usize, into: &mut [u8]) -> Option<()> {
        let len = into.len();
        let range = |start: *mut u8| libc::iovec { iov_base: start.cast(), iov_len: len };
        // SAFETY: `into` holds `len` bytes. The caller of `direct` guarantees the source, or else
        // the kernel checks it.
        unsafe {
            if self.is_direct {
                return (address >= 4096).then(|| ptr::copy(address as _, into.as_mut_ptr(), len));
            }
            let (to, from) = (range(into.as_mut_ptr()), range(address as _));
            (libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) == len as isize)
                .then_some(())
        }
    }

    /// Passes the range to `read` without copying it. Returns `None` unless this is a direct
    /// reader.
    pub fn in_place<T>(self, address: usize, len: usize, read: impl Fn(&[u8]) -> T) -> Option<T> {
        // SAFETY: the caller of `direct` guarantees the range.
        (self.is_direct && address >= 4096)
            .then(|| read(unsafe { slice::from_raw_parts(address as *const u8, len) }))
    }

    pub fn bytes(self, address: usize, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_into(address, &mut bytes).map(|()| bytes)
    }

    /// Reads a struct of `len` bytes, at most 160, and returns a function that gives the word at an
    /// offset.
    pub fn fields(self, address: usize, len: usize) -> Option<impl Fn(usize) -> usize> {
        let mut bytes = [0; 168];
        self.read_into(address, &mut bytes[..len])?;
        Some(move |offset: usize| {
            bytes[offset..].first_chunk().map_or(0, |word| usize::from_ne_bytes(*word))
        })
    }

    pub fn word(self, address: usize) -> Option<usize> {
        let mut bytes = [0; 8];
        self.read_into(address, &mut bytes).map(|()| usize::from_ne_bytes(bytes))
    }
}
