//! Many DMAs in one call to `cuMemcpyBatchAsync`. They run back to back, while the link idles for
//! some microseconds after each separate `cuMemcpyAsync`.

use crate::{
    Device, Result, StreamRef, call, driver, registration,
    segments::Segment,
    sys::{CUdevice_attribute as Attribute, CUmemcpyAttributes, CUmemcpySrcAccessOrder},
};

/// `cuMemcpyBatchAsync` is reported to crash or hang from this compute capability (Blackwell) on.
const FIRST_UNSAFE_MAJOR: i32 = 10;

/// `cuMemcpyBatchAsync` came with CUDA 12.8. It faults where the GPU and the host have different
/// addresses for registered memory, as under WSL2.
pub fn is_supported(device: Device) -> Result<bool> {
    let has_same_addresses =
        device.attribute(Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)?;
    let major = device.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let has_call = driver::load()?.cuMemcpyBatchAsync.is_some();
    Ok(has_call && has_same_addresses != 0 && major < FIRST_UNSAFE_MAJOR)
}

/// Queues a DMA for each segment. It fails on the legacy stream, and if `pinned` is not pinned.
///
/// # Safety
/// As for [`segments::enqueue`](crate::segments::enqueue), on a GPU that [is supported](is_supported).
pub unsafe fn enqueue(
    pinned: *mut u8,
    segments: &[Segment],
    is_upload: bool,
    stream: StreamRef<'_>,
) -> Result<()> {
    let host = registration::device_address(pinned)?;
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
}
