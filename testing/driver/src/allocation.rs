//! One allocation of device, managed or pinned memory. All of them are host mappings.

use std::{ffi::c_void, sync::Arc};

use busway_cuda::sys::CUdevice;

use crate::{abi::Handle, pinned_pages::PinnedPages};

/// This bit is set in device addresses, so that a host thread that dereferences one crashes.
pub const DEVICE_BIT: u64 = 1 << 62;

/// The reported size is small, so that programs that size their work by it finish quickly.
pub const DEVICE_MEMORY: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Device,
    /// A mapping in a virtual address reservation, with its access flags.
    Mapped(u32),
    Managed,
    Pinned,
    Registered,
}

pub struct Allocation {
    pub start: u64,
    pub len: usize,
    pub kind: Kind,
    pub context: Handle,
    pub device: CUdevice,
    /// Those with which host memory was pinned.
    pub flags: u32,
    pub pages: Option<Arc<PinnedPages>>,
}

impl Allocation {
    pub fn is_pinned(&self) -> bool {
        matches!(self.kind, Kind::Pinned | Kind::Registered)
    }

    pub fn end(&self) -> u64 {
        self.start + self.len as u64
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if matches!(self.kind, Kind::Device | Kind::Managed | Kind::Pinned) {
            // SAFETY: `allocate` mapped it.
            unsafe { libc::munmap((self.start & !DEVICE_BIT) as *mut c_void, self.len) };
        }
    }
}
