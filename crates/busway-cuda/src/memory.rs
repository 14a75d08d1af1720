//! Device and pinned allocations.

use std::{
    ffi::c_void,
    ops::{Deref, DerefMut},
    slice,
};

use crate::{PrimaryContext, RelaxedCapture, Result, call, query, sys::CUdeviceptr};

/// An address in device memory.
pub type DevicePtr = CUdeviceptr;

/// A device allocation, whose initial contents are unspecified.
#[derive(Debug)]
pub struct DeviceBuffer<'c> {
    context: &'c PrimaryContext,
    ptr: DevicePtr,
    len: usize,
}

impl<'c> DeviceBuffer<'c> {
    pub fn new(context: &'c PrimaryContext, len: usize) -> Result<Self> {
        let _current = context.enter()?;
        // SAFETY: the only pointer is to a local. The driver refuses a size of zero.
        let ptr = unsafe { query!(|out| cuMemAlloc_v2(out, len.max(1))) }?;
        Ok(Self { context, ptr, len })
    }

    pub fn ptr(&self) -> DevicePtr {
        self.ptr
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies `source` to the start of the buffer with a plain `cuMemcpyHtoD`, and waits for it.
    ///
    /// # Panics
    /// If `source` is longer than the buffer.
    pub fn write(&mut self, source: &[u8]) -> Result<()> {
        assert!(source.len() <= self.len, "the source is longer than the device buffer");
        let _current = self.context.enter()?;
        // SAFETY: both ranges are ours and long enough.
        unsafe { call!(cuMemcpyHtoD_v2(self.ptr, source.as_ptr().cast(), source.len())) }?;
        crate::StreamRef::LEGACY.synchronize()
    }

    /// Fills `destination` from the start of the buffer with a plain `cuMemcpyDtoH`.
    ///
    /// # Panics
    /// If `destination` is longer than the buffer.
    pub fn read(&self, destination: &mut [u8]) -> Result<()> {
        let len = destination.len();
        assert!(len <= self.len, "the destination is longer than the device buffer");
        let _current = self.context.enter()?;
        // SAFETY: both ranges are ours and long enough, and the call returns when it is done.
        unsafe { call!(cuMemcpyDtoH_v2(destination.as_mut_ptr().cast(), self.ptr, len)) }
    }
}

impl Drop for DeviceBuffer<'_> {
    fn drop(&mut self) {
        let _guards = (self.context.enter(), RelaxedCapture::enter());
        // SAFETY: we own the allocation.
        let _ = unsafe { call!(cuMemFree_v2(self.ptr)) };
    }
}

/// Zero-initialised pinned (page-locked) host memory, which the GPU accesses without staging.
#[derive(Debug)]
pub struct PinnedBuffer<'c> {
    context: &'c PrimaryContext,
    ptr: *mut u8,
    len: usize,
}

impl<'c> PinnedBuffer<'c> {
    pub fn new(context: &'c PrimaryContext, len: usize) -> Result<Self> {
        let _current = context.enter()?;
        // SAFETY: the driver gives at least `len` writable bytes.
        let ptr = unsafe {
            let ptr: *mut c_void = query!(|out| cuMemHostAlloc(out, len.max(1), 0))?;
            ptr.write_bytes(0, len);
            ptr.cast()
        };
        Ok(Self { context, ptr, len })
    }
}

impl Deref for PinnedBuffer<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: we own these initialised bytes.
        unsafe { slice::from_raw_parts(self.ptr, self.len) }
    }
}

impl DerefMut for PinnedBuffer<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: we own these initialised bytes.
        unsafe { slice::from_raw_parts_mut(self.ptr, self.len) }
    }
}

impl Drop for PinnedBuffer<'_> {
    fn drop(&mut self) {
        let _guards = (self.context.enter(), RelaxedCapture::enter());
        // SAFETY: we own the allocation.
        let _ = unsafe { call!(cuMemFreeHost(self.ptr.cast())) };
    }
}
