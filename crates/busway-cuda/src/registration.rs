//! Pins and unpins host memory that busway has mapped.

use std::ffi::c_void;

use crate::{DevicePtr, MemoryKind, PointerInfo, Result, call, query};

/// Pins a range in the current context. One DMA must not span two such ranges.
///
/// # Safety
/// The range must be ours, and stay mapped until it is unregistered or its context has ended.
pub unsafe fn register(start: *mut u8, len: usize, flags: u32) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { call!(cuMemHostRegister_v2(start.cast(), len, flags)) }
}

/// Waits for the GPU to finish its work first. Other threads' CUDA calls block meanwhile.
///
/// # Safety
/// We must have registered the range that starts there.
pub unsafe fn unregister(start: *mut u8) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe { call!(cuMemHostUnregister(start.cast::<c_void>())) }
}

/// The address at which the current context's GPU reaches pinned memory. It fails for any other memory.
pub fn device_address(host: *mut u8) -> Result<DevicePtr> {
    // SAFETY: the address is only looked up, and the result goes to a local.
    unsafe { query!(|out| cuMemHostGetDevicePointer_v2(out, host.cast(), 0)) }
}

/// Whether memory may still be pinned. Destroying or resetting its context unpins it.
pub fn may_be_registered(start: *mut u8) -> bool {
    !PointerInfo::of(start as u64).is_ok_and(|info| info.kind == MemoryKind::Pageable)
}
