//! The 2D and 3D copy functions, and CUDA arrays.

use std::sync::Arc;

use busway_cuda::{copies::StridedShape, sys::*};

use crate::{
    abi::{CuResult, INVALID_VALUE, write_out},
    allocation::Kind,
    copies::{copy_bytes, max_buffered_len, memory_kind},
    cupti::{self, MemoryKind},
    faults, memory,
    streams::{self, LEGACY},
};

/// Its elements are in linear device memory, and its channels are floats.
struct Array {
    descriptor: CUDA_ARRAY3D_DESCRIPTOR,
    start: u64,
}

impl Array {
    fn size(array: &CUDA_ARRAY3D_DESCRIPTOR) -> [usize; 3] {
        [array.Width * 4 * array.NumChannels as usize, array.Height.max(1), array.Depth.max(1)]
    }
}

/// The address of each row on one side of a copy.
unsafe fn rows(
    (kind, host, device, array): (CUmemorytype, u64, u64, CUarray),
    [x, y, z]: [usize; 3],
    [pitch, slice_rows]: [usize; 2],
    [width, height, depth]: [usize; 3],
) -> CuResult<Vec<u64>> {
    let (start, [pitch, slice_rows, slices]) = match kind {
        CUmemorytype::CU_MEMORYTYPE_ARRAY => {
            // SAFETY: `cuArray3DCreate_v2` made the handle.
            let array = unsafe { &*array.cast::<Array>() };
            (array.start, Array::size(&array.descriptor))
        }
        CUmemorytype::CU_MEMORYTYPE_HOST => (host, [pitch, slice_rows, usize::MAX]),
        _ => (device, [pitch, slice_rows, usize::MAX]),
    };
    if x + width > pitch
        || (y + height > slice_rows && (depth > 1 || slice_rows > 0))
        || z + depth > slices
    {
        return Err(INVALID_VALUE);
    }
    let row = |index: usize| (z + index / height) * slice_rows + y + index % height;
    Ok((0..height * depth).map(|index| start + (row(index) * pitch + x) as u64).collect())
}

unsafe fn copy(shape: StridedShape, stream: Option<CUstream>) -> CuResult {
    // SAFETY: the caller passed a description, and arrays of ours.
    let (width, to, from) = unsafe {
        let it = shape.read().ok_or(INVALID_VALUE)?;
        let extent = [it.WidthInBytes, it.Height, it.Depth];
        let to = (it.dstMemoryType, it.dstHost as u64, it.dstDevice, it.dstArray);
        let from = (it.srcMemoryType, it.srcHost as u64, it.srcDevice, it.srcArray);
        (
            it.WidthInBytes,
            rows(to, [it.dstXInBytes, it.dstY, it.dstZ], [it.dstPitch, it.dstHeight], extent)?,
            rows(from, [it.srcXInBytes, it.srcY, it.srcZ], [it.srcPitch, it.srcHeight], extent)?,
        )
    };
    let len = width * to.len();
    if len == 0 {
        return Ok(());
    }
    let kind =
        |rows: &[u64]| memory_kind(rows[0], (rows[rows.len() - 1] - rows[0]) as usize + width);
    let kinds = [kind(&to)?, kind(&from)?];
    let is_buffered = stream.is_some()
        && kinds == [MemoryKind::Device, MemoryKind::Pageable]
        && len <= max_buffered_len();
    let mut buffer = vec![0u8; if is_buffered { len } else { 0 }];
    for (row, &from) in buffer.chunks_mut(width).zip(&from) {
        copy_bytes(row.as_mut_ptr() as u64, from, width);
    }
    let work = Arc::new(move || {
        faults::wait_while_held();
        for (index, &to) in to.iter().enumerate().rev() {
            let buffered = buffer.get(index * width).map(|row| &raw const *row as u64);
            copy_bytes(to, buffered.unwrap_or(from[index]), width);
        }
    });
    let on = stream.filter(|stream| !stream.is_null()).unwrap_or(LEGACY);
    let done = streams::enqueue(on, Some(cupti::copy(kinds, len, on, work)))?;
    if !is_buffered && (stream.is_none() || kinds.contains(&MemoryKind::Pageable)) {
        done.wait();
    }
    Ok(())
}

exports! {
    fn cuMemcpy2D_v2(shape: *const CUDA_MEMCPY2D) { copy(StridedShape::TwoD(shape), None) }
    fn cuMemcpy2DUnaligned_v2(shape: *const CUDA_MEMCPY2D) { copy(StridedShape::TwoD(shape), None) }
    fn cuMemcpy2DAsync_v2(shape: *const CUDA_MEMCPY2D, stream: CUstream) { copy(StridedShape::TwoD(shape), Some(stream)) }
    fn cuMemcpy3D_v2(shape: *const CUDA_MEMCPY3D) { copy(StridedShape::ThreeD(shape), None) }
    fn cuMemcpy3DAsync_v2(shape: *const CUDA_MEMCPY3D, stream: CUstream) { copy(StridedShape::ThreeD(shape), Some(stream)) }

    fn cuArray3DCreate_v2(out: *mut CUarray, descriptor: &CUDA_ARRAY3D_DESCRIPTOR) {
        let start = memory::allocate(Array::size(descriptor).iter().product(), Kind::Device)?;
        write_out(out, Box::into_raw(Box::new(Array { descriptor: *descriptor, start })).cast())
    }
    fn cuArray3DGetDescriptor_v2(out: *mut CUDA_ARRAY3D_DESCRIPTOR, array: CUarray) {
        write_out(out, (*array.cast::<Array>()).descriptor)
    }
}
