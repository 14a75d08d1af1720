//! Reads the description of a 2D or 3D copy, and accepts only one that the driver certainly would.

use busway_cuda::{
    MemoryKind, PointerInfo, StreamRef,
    copies::StridedShape,
    query,
    sys::{
        CUDA_ARRAY3D_DESCRIPTOR, CUDA_ARRAY3D_LAYERED, CUDA_ARRAY3D_SURFACE_LDST,
        CUDA_ARRAY3D_TEXTURE_GATHER, CUDA_MEMCPY3D, CUarray_format as Format,
        CUmemorytype as Memory,
    },
};

use super::rows::{DeviceSide, Pitched, Rows, reversed};
use crate::{Admitted, Bypass, Direction, Transfer, Waiting, admission::device_holding};

/// Every GPU's `CU_DEVICE_ATTRIBUTE_MAX_PITCH`.
const MAX_PITCH: usize = i32::MAX as usize;

/// The bytes that a copy moves.
pub fn len_of(shape: &CUDA_MEMCPY3D) -> usize {
    shape.WidthInBytes.saturating_mul(shape.Height).saturating_mul(shape.Depth)
}

/// As [`Transfer::admit`].
///
/// # Safety
/// The shape must be null or valid, and any array that it names alive.
pub unsafe fn admit(
    shape: StridedShape,
    stream: StreamRef<'_>,
    waiting: Waiting,
    is_in_run: bool,
) -> Result<Admitted<'_>, Bypass> {
    let is_2d = matches!(shape, StridedShape::TwoD(_));
    // SAFETY: passed on from the caller.
    let shape = unsafe { shape.read() }.ok_or(Bypass::Strided)?;
    // Each side is read as a destination.
    let (direction, host, device) = match is_on_device(&shape)? {
        true => (Direction::Upload, reversed(&shape), shape),
        false => (Direction::Download, shape, reversed(&shape)),
    };
    let start = match host.dstMemoryType {
        Memory::CU_MEMORYTYPE_HOST => host.dstHost.cast(),
        Memory::CU_MEMORYTYPE_UNIFIED => host.dstDevice as *mut u8,
        _ => return Err(Bypass::SameSide),
    };
    let len = len_of(&shape);
    let transfer = Transfer { direction, host: start, device: 0, len, stream, waiting };
    transfer.check_likely_gain(is_in_run)?;
    if shape.srcLOD | shape.dstLOD | shape.reserved0.addr() | shape.reserved1.addr() != 0 {
        return Err(Bypass::Strided);
    }
    let extent = [shape.WidthInBytes, shape.Height, shape.Depth];
    let (host, _) = pitched(&host, start as usize).ok_or(Bypass::Strided)?;
    let transfer = Transfer { host: host.start as *mut u8, ..transfer };
    transfer.check_pageable()?;
    let (device, gpu) = match device.dstMemoryType {
        Memory::CU_MEMORYTYPE_ARRAY => {
            // SAFETY: passed on from the caller.
            (unsafe { array(&device, is_2d) }.ok_or(Bypass::Strided)?, None)
        }
        Memory::CU_MEMORYTYPE_DEVICE | Memory::CU_MEMORYTYPE_UNIFIED => {
            let (rows, span) =
                pitched(&device, device.dstDevice as usize).ok_or(Bypass::Strided)?;
            (DeviceSide::Linear(rows), Some(device_holding(rows.start as u64, span)?))
        }
        _ => return Err(Bypass::SameSide),
    };
    let mut copy = Admitted::new(transfer, Some(Rows { direction, extent, host, device }), gpu)?;
    copy.is_in_run = is_in_run;
    copy.if_mapped()
}

fn is_on_device(side: &CUDA_MEMCPY3D) -> Result<bool, Bypass> {
    Ok(match side.dstMemoryType {
        Memory::CU_MEMORYTYPE_UNIFIED => {
            matches!(PointerInfo::of(side.dstDevice)?.kind, MemoryKind::Device(_))
        }
        kind => kind != Memory::CU_MEMORYTYPE_HOST,
    })
}

/// The rows of a destination in linear memory, and their span.
fn pitched(side: &CUDA_MEMCPY3D, base: usize) -> Option<(Pitched, usize)> {
    let (pitch, rows_per_slice) = (side.dstPitch, side.dstHeight);
    let fits = side.dstXInBytes.checked_add(side.WidthInBytes)? <= pitch
        && side.dstY.checked_add(side.Height)? <= rows_per_slice
        && pitch <= MAX_PITCH;
    let first_row = side.dstZ.checked_mul(rows_per_slice)?.checked_add(side.dstY)?;
    let start = first_row.checked_mul(pitch)?.checked_add(side.dstXInBytes)?.checked_add(base)?;
    let rows = Some(Pitched { start, pitch, rows_per_slice }).filter(|_| fits && base != 0)?;
    Some((rows, rows.span([side.WidthInBytes, side.Height, side.Depth])?))
}

/// A destination in a CUDA array of plain elements.
unsafe fn array(side: &CUDA_MEMCPY3D, is_2d: bool) -> Option<DeviceSide> {
    const PLAIN: u32 =
        CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_SURFACE_LDST | CUDA_ARRAY3D_TEXTURE_GATHER;
    let handle = Some(side.dstArray).filter(|handle| !handle.is_null())?;
    // SAFETY: the caller keeps the array alive.
    let array: CUDA_ARRAY3D_DESCRIPTOR =
        unsafe { query!(|out| cuArray3DGetDescriptor_v2(out, handle)) }.ok()?;
    let channel = match array.Format {
        Format::CU_AD_FORMAT_UNSIGNED_INT8 | Format::CU_AD_FORMAT_SIGNED_INT8 => 1,
        Format::CU_AD_FORMAT_UNSIGNED_INT16 | Format::CU_AD_FORMAT_SIGNED_INT16 => 2,
        Format::CU_AD_FORMAT_UNSIGNED_INT32 | Format::CU_AD_FORMAT_SIGNED_INT32 => 4,
        Format::CU_AD_FORMAT_HALF => 2,
        Format::CU_AD_FORMAT_FLOAT => 4,
        _ => return None,
    };
    let element = channel * array.NumChannels as usize;
    let origin = [side.dstXInBytes, side.dstY, side.dstZ];
    let extent = [side.WidthInBytes, side.Height, side.Depth];
    let size = [array.Width * element, array.Height.max(1), array.Depth.max(1)];
    // A DMA ends at a multiple of a large power of two, which must not split an element.
    let is_plain = array.Flags & !PLAIN == 0
        && element.is_power_of_two()
        && (origin[0] | extent[0]).is_multiple_of(element)
        && (!is_2d || array.Depth == 0)
        && (0..3).all(|axis| origin[axis].saturating_add(extent[axis]) <= size[axis]);
    is_plain.then_some(DeviceSide::Array { handle: handle as usize, origin })
}
