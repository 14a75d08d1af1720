//! Host memory of our own that is pinned (page-locked) with `cuMemHostRegister`.

use std::mem::ManuallyDrop;

use busway_host::{Mapping, fork};

use crate::{
    Context, DevicePtr, RelaxedCapture, Result, registration, sys::CU_MEMHOSTREGISTER_PORTABLE,
};

/// A mapping whose pinned prefix can grow. Registering memory is several times faster than
/// `cuMemHostAlloc`, and the memory survives a device reset.
///
/// Dropping the mapping unpins it, which waits for the GPU. If that fails, the memory is leaked,
/// since the GPU may still access it.
#[derive(Debug)]
pub struct PinnedMapping {
    context: Context,
    mapping: ManuallyDrop<Mapping>,
    flags: u32,
    /// The offset at which each registration ends.
    ends: Vec<usize>,
}

impl PinnedMapping {
    /// Takes a mapping without pinning any of it.
    ///
    /// # Safety
    /// The context must be alive during each call that pins, and at the drop if any memory is still
    /// pinned.
    pub unsafe fn new(context: Context, mapping: Mapping) -> Self {
        fork::watch();
        Self { context, mapping: ManuallyDrop::new(mapping), flags: 0, ends: Vec::new() }
    }

    /// Makes the memory count as pinned in every context, and not only in its own.
    pub fn portable(mut self) -> Self {
        self.flags |= CU_MEMHOSTREGISTER_PORTABLE;
        self
    }

    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    pub fn start(&self) -> *mut u8 {
        self.mapping.start() as *mut u8
    }

    /// Returns how many bytes [`pin`](Self::pin) has pinned, without asking the driver whether they
    /// still are.
    pub fn pinned_len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Whether any of the memory may still be pinned. Destroying or resetting the context unpins
    /// it.
    pub fn is_pinned(&self) -> bool {
        !self.ends.is_empty() && registration::may_be_registered(self.start())
    }

    /// Forgets the registrations if the driver has dropped them, and returns whether any memory is
    /// still pinned.
    pub fn refresh(&mut self) -> bool {
        if !self.is_pinned() {
            self.ends.clear();
        }
        !self.ends.is_empty()
    }

    /// Pins the first `len` bytes. Each call adds a separate registration, and one DMA must not
    /// span two of them.
    pub fn pin(&mut self, len: usize) -> Result<()> {
        assert!(len <= self.mapping.size(), "the mapping is shorter than {len} bytes");
        let pinned = self.pinned_len();
        if len > pinned {
            let _guards = (self.context.enter()?, RelaxedCapture::enter()?);
            let start = self.start().wrapping_add(pinned);
            // SAFETY: the range is ours, and stays mapped while it is registered.
            unsafe { registration::register(start, len - pinned, self.flags) }?;
            self.ends.push(len);
        }
        Ok(())
    }

    /// Returns the address at which a kernel reads and writes the pinned memory (zero-copy).
    pub fn device_address(&self) -> Result<DevicePtr> {
        let _current = self.context.enter()?;
        registration::device_address(self.start())
    }

    /// Unpins the whole mapping, after waiting for the GPU to finish its work.
    pub fn unpin(&mut self) -> Result<()> {
        if fork::is_child() || !self.refresh() {
            return Ok(());
        }
        let _guards = (self.context.enter()?, RelaxedCapture::enter()?);
        while let Some((_, earlier)) = self.ends.split_last() {
            let start = self.start().wrapping_add(earlier.last().copied().unwrap_or(0));
            // SAFETY: we registered the range that starts there.
            unsafe { registration::unregister(start) }?;
            self.ends.pop();
        }
        Ok(())
    }
}

impl Drop for PinnedMapping {
    fn drop(&mut self) {
        // A forked child does not inherit the mapping, and may have put something else at its address.
        if !fork::is_child() && self.unpin().is_ok() {
            // SAFETY: the GPU can no longer access the mapping, and this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.mapping) };
        }
    }
}
