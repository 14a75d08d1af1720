//! Many DMAs in one call to `cuMemcpyBatchAsync`. They run back to back, while the link idles for
//! some microseconds after each separate `cuMemcpyAsync`.

use crate::{
    DevicePtr, Result, StreamRef, call, driver, query,
    segments::Segment,
    sys::{CUmemcpyAttributes, CUmemcpySrcAccessOrder},
};

/// Whether the driver has the call, which came with CUDA 12.8.
pub fn is_supported() -> bool {
    driver::load().is_ok_and(|api| api.cuMemcpyBatchAsync.is_some())
}

/// Returns `false`, with nothing queued, if this stream or this memory cannot take a batch.
///
/// # Safety
/// As for [`segments::enqueue`](crate::segments::enqueue).
pub unsafe fn enqueue(
    pinned: *mut u8,
    segments: &[Segment],
    is_upload: bool,
    stream: StreamRef<'_>,
) -> Result<bool> {
    if stream == StreamRef::LEGACY || !is_supported() {
        return Ok(false);
    }
    // SAFETY: the address is only looked up.
    let host: DevicePtr =
        unsafe { query!(|out| cuMemHostGetDevicePointer_v2(out, pinned.cast(), 0)) }?;
    // Where the GPU has another address for registered memory, as under WSL2, a batch would fault.
    if host != pinned as DevicePtr {
        return Ok(false);
    }
    let on_host = Vec::from_iter(segments.iter().map(|it| host + u64::from(it.offset)));
    let on_device = Vec::from_iter(segments.iter().map(|it| it.device));
    let mut lens = Vec::from_iter(segments.iter().map(|it| it.len as usize));
    let (mut to, mut from) = if is_upload { (on_device, on_host) } else { (on_host, on_device) };
    let (to, from, lens) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr());
    let attributes = &mut CUmemcpyAttributes {
        srcAccessOrder: CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
        ..Default::default()
    };
    let (count, stream) = (segments.len(), stream.as_raw());
    // SAFETY: each array has `count` items, and the caller guarantees the ranges.
    unsafe {
        call!(cuMemcpyBatchAsync(to, from, lens, count, attributes, &mut 0, 1, &mut 0, stream))
    }
    .map(|()| true)
}
