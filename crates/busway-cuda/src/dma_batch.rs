//! Many DMAs in one call to `cuMemcpyBatchAsync`. They run back to back, while the link idles for
//! some microseconds after each separate `cuMemcpyAsync`.

use crate::{
    Device, DevicePtr, Result, StreamRef, call, driver, query,
    segments::Segment,
    sys::{CUdevice_attribute as Attribute, CUmemcpyAttributes, CUmemcpySrcAccessOrder},
};

/// The call is reported to crash or hang on GPUs of this compute capability (Blackwell) and later.
const FIRST_UNSAFE_MAJOR: i32 = 10;

/// The call came with CUDA 12.8. It faults where the GPU has another address for registered memory
/// than the host has, as under WSL2.
pub fn is_supported(device: Device) -> Result<bool> {
    let has_same_addresses =
        device.attribute(Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)?;
    let major = device.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let has_call = driver::load()?.cuMemcpyBatchAsync.is_some();
    Ok(has_call && has_same_addresses != 0 && major < FIRST_UNSAFE_MAJOR)
}

/// The driver refuses the legacy stream.
///
/// # Safety
/// As for [`segments::enqueue`](crate::segments::enqueue), on a GPU that [is supported](is_supported).
pub unsafe fn enqueue(
    pinned: *mut u8,
    segments: &[Segment],
    is_upload: bool,
    stream: StreamRef<'_>,
) -> Result<()> {
    // SAFETY: the address is only looked up, which fails unless it is pinned.
    let host: DevicePtr =
        unsafe { query!(|out| cuMemHostGetDevicePointer_v2(out, pinned.cast(), 0)) }?;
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
