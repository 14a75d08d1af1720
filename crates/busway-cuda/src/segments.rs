//! A scatter/gather kernel, which makes many small copies between one pinned range and device
//! memory.

use crate::{DevicePtr, Result, StreamRef, launch::LibraryKernel, registration};

static KERNEL: LibraryKernel =
    LibraryKernel::new(concat!(include_str!("../kernels/segments.ptx"), "\0"), c"move_segments");
const THREADS: u32 = 256;
/// A kernel's parameters are limited to 4 KiB.
const SEGMENTS_PER_LAUNCH: usize = 250;

#[derive(Debug, Clone, Copy, Default)]
#[repr(C)]
pub struct Segment {
    pub device: DevicePtr,
    /// The offset from the start of the pinned range.
    pub offset: u32,
    pub len: u32,
}

/// The kernel's parameter. The launch copies it, so it does not have to outlive the call.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table {
    pub host: DevicePtr,
    pub is_upload: u64,
    pub segments: [Segment; SEGMENTS_PER_LAUNCH],
}

/// # Safety
/// `pinned` must be pinned in the current context, and each segment must be valid on both sides,
/// with nothing else using its destination, until the stream has run it.
pub unsafe fn enqueue(
    pinned: *mut u8,
    segments: &[Segment],
    is_upload: bool,
    stream: StreamRef<'_>,
) -> Result<()> {
    let host = registration::device_address(pinned)?;
    // SAFETY: passed on from the caller.
    unsafe { enqueue_at(host, segments, is_upload, stream) }
}

/// As [`enqueue`], for a range that the GPU addresses at `host`, which may be in its own memory.
///
/// # Safety
/// As for [`enqueue`].
pub unsafe fn enqueue_at(
    host: DevicePtr,
    segments: &[Segment],
    is_upload: bool,
    stream: StreamRef<'_>,
) -> Result<()> {
    let mut table = Table {
        host,
        is_upload: is_upload.into(),
        segments: [Segment::default(); SEGMENTS_PER_LAUNCH],
    };
    segments.chunks(SEGMENTS_PER_LAUNCH).try_for_each(|batch| {
        table.segments[..batch.len()].copy_from_slice(batch);
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { KERNEL.launch([batch.len() as u32, THREADS], &table, stream) }
    })
}
