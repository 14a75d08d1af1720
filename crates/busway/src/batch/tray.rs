//! Pinned memory for a batch of downloads that is too small for the ring.
//!
//! The driver waits for each download into pageable memory by itself. Here they queue up and share one wait.

use std::{ffi::c_void, mem::ManuallyDrop};

use busway_cuda::{Context, RelaxedCapture, Result, call};

use crate::{Workers, mapping::Mapping, plan::TRAY, staging::Cargo, stores::Stores, workers::Job};

pub struct Tray {
    context: Context,
    mapping: ManuallyDrop<Mapping>,
    /// It could not be pinned, or after an error a download may still be on its way here.
    is_spoilt: bool,
}

impl Tray {
    pub fn new(context: Context, workers: &Workers) -> Option<Self> {
        let mapping = ManuallyDrop::new(Mapping::new(TRAY, workers)?);
        Some(Self { context, mapping, is_spoilt: false })
    }

    pub fn is_registered(&self) -> bool {
        self.mapping.is_registered()
    }

    /// Whether it can be used. It pins at the first use, and again after a device reset.
    pub fn make_ready(&mut self) -> bool {
        let pin = || {
            let _relaxed = RelaxedCapture::enter()?;
            // SAFETY: the range is ours, and stays mapped while it is registered.
            unsafe { call!(cuMemHostRegister_v2(self.mapping.start() as *mut c_void, TRAY, 0)) }
        };
        self.is_spoilt = self.is_spoilt || !(self.is_registered() || pin().is_ok());
        !self.is_spoilt
    }

    /// Returns once the downloads are complete.
    ///
    /// # Safety
    /// The tray must be ready, and the batch no longer than [`TRAY`], with valid ranges.
    pub unsafe fn receive(&mut self, batch: &(impl Cargo + Job)) -> Result<()> {
        let start = self.mapping.start() as *mut u8;
        // SAFETY: passed on from the caller.
        let enqueued = unsafe { batch.enqueue(0, start, batch.len()) };
        batch.stream().synchronize().inspect_err(|_| self.is_spoilt = true).and(enqueued)?;
        // SAFETY: as above, and the bytes have landed.
        unsafe { batch.run(0, start, batch.len(), Stores::Cached) };
        Ok(())
    }
}

impl Drop for Tray {
    fn drop(&mut self) {
        let unpin = || {
            let _guards = (self.context.enter()?, RelaxedCapture::enter()?);
            // SAFETY: we registered it; the driver waits for the GPU before it lets go.
            unsafe { call!(cuMemHostUnregister(self.mapping.start() as *mut c_void)) }
        };
        if !self.is_registered() || unpin().is_ok() {
            // SAFETY: the GPU cannot reach the mapping now.
            unsafe { ManuallyDrop::drop(&mut self.mapping) };
        }
    }
}
