//! Host memory of our own that is pinned (page-locked) with `cuMemHostRegister`.

use std::{ffi::c_void, mem::ManuallyDrop};

use busway_host::{Mapping, fork};

use crate::{
    Context, MemoryKind, PointerInfo, RelaxedCapture, Result, call,
    sys::CU_MEMHOSTREGISTER_PORTABLE,
};

/// A mapping of which a growing prefix is pinned. That costs several times less than `cuMemHostAlloc`,
/// and the memory outlives a device reset.
///
/// Dropping it unpins it, which waits for the GPU. If that fails, the memory is leaked, since the GPU
/// may still reach it.
#[derive(Debug)]
pub struct PinnedMapping {
    context: Context,
    mapping: ManuallyDrop<Mapping>,
    flags: u32,
    /// The offset at which each registration ends.
    ends: Vec<usize>,
}

impl PinnedMapping {
    /// Nothing is pinned yet.
    ///
    /// # Safety
    /// The context must be alive during each call that pins, and at the drop if any is still pinned.
    pub unsafe fn new(context: Context, mapping: Mapping) -> Self {
        fork::watch();
        Self { context, mapping: ManuallyDrop::new(mapping), flags: 0, ends: Vec::new() }
    }

    /// Has every context treat it as pinned, and not only its own.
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

    /// How much [`pin`](Self::pin) has pinned, without asking the driver whether it still is.
    pub fn pinned_len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Whether the driver may still hold any of it. It lets go when the context ends or is reset.
    pub fn is_pinned(&self) -> bool {
        let is_pageable = |info: PointerInfo| info.kind == MemoryKind::Pageable;
        !self.ends.is_empty() && !PointerInfo::of(self.start() as u64).is_ok_and(is_pageable)
    }

    /// Starts afresh if the driver has let go, and says whether any is still pinned.
    pub fn refresh(&mut self) -> bool {
        if !self.is_pinned() {
            self.ends.clear();
        }
        !self.ends.is_empty()
    }

    /// Pins the first `len` bytes. One DMA must not span the end of an earlier call's bytes.
    pub fn pin(&mut self, len: usize) -> Result<()> {
        assert!(len <= self.mapping.size(), "the mapping is shorter than {len} bytes");
        let pinned = self.pinned_len();
        if len > pinned {
            let _guards = (self.context.enter()?, RelaxedCapture::enter()?);
            let start = self.start().wrapping_add(pinned).cast();
            // SAFETY: the range is ours, and stays mapped while it is registered.
            unsafe { call!(cuMemHostRegister_v2(start, len - pinned, self.flags)) }?;
            self.ends.push(len);
        }
        Ok(())
    }

    /// Unpins all of it, once the GPU has finished its work.
    pub fn unpin(&mut self) -> Result<()> {
        if fork::is_child() || !self.refresh() {
            return Ok(());
        }
        let _guards = (self.context.enter()?, RelaxedCapture::enter()?);
        while let Some((_, earlier)) = self.ends.split_last() {
            let start = self.start().wrapping_add(earlier.last().copied().unwrap_or(0));
            // SAFETY: we registered the range that starts there.
            unsafe { call!(cuMemHostUnregister(start.cast::<c_void>())) }?;
            self.ends.pop();
        }
        Ok(())
    }
}

impl Drop for PinnedMapping {
    fn drop(&mut self) {
        // A forked child does not inherit the mapping, and may have put something else at its address.
        if !fork::is_child() && self.unpin().is_ok() {
            // SAFETY: the GPU cannot reach the mapping now, and this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.mapping) };
        }
    }
}
