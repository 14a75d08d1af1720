//! Device memory, whoever allocated it.

use busway_cuda::{DeviceBuffer, DevicePtr};

/// A range of device memory that the engine may copy to and from.
///
/// # Safety
/// While the value is borrowed, its range must stay the same and stay allocated.
pub unsafe trait DeviceMemory {
    fn address(&self) -> DevicePtr;

    /// In bytes.
    fn size(&self) -> usize;
}

// SAFETY: the buffer owns its range.
unsafe impl DeviceMemory for DeviceBuffer<'_> {
    fn address(&self) -> DevicePtr {
        self.ptr()
    }

    fn size(&self) -> usize {
        self.len()
    }
}

/// Memory that another library owns, such as cudarc.
#[derive(Debug)]
pub struct RawDeviceMemory {
    address: DevicePtr,
    size: usize,
}

impl RawDeviceMemory {
    /// # Safety
    /// The `size` bytes at `address` must be device memory that outlives the result.
    pub unsafe fn new(address: DevicePtr, size: usize) -> Self {
        Self { address, size }
    }
}

// SAFETY: whoever made it guaranteed the range.
unsafe impl DeviceMemory for RawDeviceMemory {
    fn address(&self) -> DevicePtr {
        self.address
    }

    fn size(&self) -> usize {
        self.size
    }
}
