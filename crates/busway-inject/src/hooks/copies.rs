//! The driver's plain copies.

use std::ffi::c_void;

use busway::{
    Direction::{self, Download, Upload},
    Waiting,
};
use busway_cuda::{
    DevicePtr, StreamRef,
    sys::{CUresult, CUstream},
};

use super::stream_or;
use crate::{
    blocking,
    takeover::{self, Request},
};

const LEGACY: StreamRef = StreamRef::LEGACY;
const PER_THREAD: StreamRef = StreamRef::PER_THREAD;

/// A copy's place in a stream, and whether the driver would block for it.
type Order = (StreamRef<'static>, Waiting);

fn synchronous(stream: StreamRef<'static>) -> Order {
    (stream, Waiting::Allowed)
}

fn queued(stream: CUstream, default: StreamRef<'static>) -> Order {
    (stream_or(stream, default), blocking::waiting(Waiting::AsDriver))
}

#[inline]
fn copy(
    direction: Option<Direction>,
    (to, from, len): (DevicePtr, DevicePtr, usize),
    (stream, waiting): Order,
    driver: impl FnOnce() -> CUresult,
) -> CUresult {
    // SAFETY: only the hooks below call this, with the program's arguments.
    let outcome =
        unsafe { takeover::single(Request { to, from, len, direction, stream, waiting }) };
    takeover::finish(outcome, len, stream, driver)
}

driver_hooks! {
    fn cuMemcpy(to: DevicePtr, from: DevicePtr, len: usize) [driver] {
        copy(None, (to, from, len), synchronous(LEGACY), driver)
    }
    fn cuMemcpy_ptds(to: DevicePtr, from: DevicePtr, len: usize) [driver] {
        copy(None, (to, from, len), synchronous(PER_THREAD), driver)
    }
    fn cuMemcpyAsync(to: DevicePtr, from: DevicePtr, len: usize, stream: CUstream) [driver] {
        copy(None, (to, from, len), queued(stream, LEGACY), driver)
    }
    fn cuMemcpyAsync_ptsz(to: DevicePtr, from: DevicePtr, len: usize, stream: CUstream) [driver] {
        copy(None, (to, from, len), queued(stream, PER_THREAD), driver)
    }

    fn cuMemcpyHtoD_v2(to: DevicePtr, from: *const c_void, len: usize) [driver] {
        copy(Some(Upload), (to, from as u64, len), synchronous(LEGACY), driver)
    }
    fn cuMemcpyHtoD_v2_ptds(to: DevicePtr, from: *const c_void, len: usize) [driver] {
        copy(Some(Upload), (to, from as u64, len), synchronous(PER_THREAD), driver)
    }
    fn cuMemcpyHtoDAsync_v2(to: DevicePtr, from: *const c_void, len: usize, stream: CUstream) [driver] {
        copy(Some(Upload), (to, from as u64, len), queued(stream, LEGACY), driver)
    }
    fn cuMemcpyHtoDAsync_v2_ptsz(to: DevicePtr, from: *const c_void, len: usize, stream: CUstream) [driver] {
        copy(Some(Upload), (to, from as u64, len), queued(stream, PER_THREAD), driver)
    }

    fn cuMemcpyDtoH_v2(to: *mut c_void, from: DevicePtr, len: usize) [driver] {
        copy(Some(Download), (to as u64, from, len), synchronous(LEGACY), driver)
    }
    fn cuMemcpyDtoH_v2_ptds(to: *mut c_void, from: DevicePtr, len: usize) [driver] {
        copy(Some(Download), (to as u64, from, len), synchronous(PER_THREAD), driver)
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: DevicePtr, len: usize, stream: CUstream) [driver] {
        copy(Some(Download), (to as u64, from, len), queued(stream, LEGACY), driver)
    }
    fn cuMemcpyDtoHAsync_v2_ptsz(to: *mut c_void, from: DevicePtr, len: usize, stream: CUstream) [driver] {
        copy(Some(Download), (to as u64, from, len), queued(stream, PER_THREAD), driver)
    }
}
