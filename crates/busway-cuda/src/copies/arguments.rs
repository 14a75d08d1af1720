//! The arguments of the driver's copy functions, with one type for each family of functions.

use std::{ptr, slice};

use crate::{
    DevicePtr, StreamRef,
    sys::{CUDA_MEMCPY2D, CUDA_MEMCPY3D, CUmemcpyAttributes, CUstream},
};

/// The direction that a function's name states, like the runtime's `cudaMemcpyKind`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CopyKind {
    HostToDevice,
    DeviceToHost,
    /// The driver infers the direction from the addresses.
    Inferred,
}

/// The stream that a copy runs on, and whether its function is an `Async` one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CopyStream {
    pub is_async: bool,
    raw: CUstream,
}

impl CopyStream {
    /// A blocking function has no stream argument, and runs on its `default` stream.
    #[inline]
    pub fn blocking(default: StreamRef<'static>) -> Self {
        Self { is_async: false, raw: default.as_raw() }
    }

    /// An `Async` function runs on its `default` stream if its `stream` argument is null.
    #[inline]
    pub fn asynchronous(stream: CUstream, default: StreamRef<'static>) -> Self {
        Self { is_async: true, raw: if stream.is_null() { default.as_raw() } else { stream } }
    }

    /// # Safety
    /// The stream must outlive every use of the result.
    #[inline]
    pub unsafe fn handle<'a>(self) -> StreamRef<'a> {
        // SAFETY: the caller keeps the stream alive.
        unsafe { StreamRef::from_raw(self.raw) }
    }
}

/// A copy of one contiguous range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LinearCopy {
    pub to: DevicePtr,
    pub from: DevicePtr,
    pub len: usize,
    pub kind: CopyKind,
    pub stream: CopyStream,
}

/// A 2D or 3D copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StridedCopy {
    pub shape: StridedShape,
    pub stream: CopyStream,
}

/// The program's pointer to the description of a strided copy. It may be null.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StridedShape {
    TwoD(*const CUDA_MEMCPY2D),
    ThreeD(*const CUDA_MEMCPY3D),
}

impl StridedShape {
    /// The description in its 3D form.
    ///
    /// # Safety
    /// The pointer must be null or valid.
    pub unsafe fn read(self) -> Option<CUDA_MEMCPY3D> {
        // SAFETY: passed on from the caller.
        let flat = unsafe {
            match self {
                Self::ThreeD(shape) => return shape.as_ref().copied(),
                Self::TwoD(shape) => shape.as_ref()?,
            }
        };
        Some(CUDA_MEMCPY3D {
            srcXInBytes: flat.srcXInBytes,
            srcY: flat.srcY,
            srcMemoryType: flat.srcMemoryType,
            srcHost: flat.srcHost,
            srcDevice: flat.srcDevice,
            srcArray: flat.srcArray,
            srcPitch: flat.srcPitch,
            srcHeight: flat.srcY.saturating_add(flat.Height),
            dstXInBytes: flat.dstXInBytes,
            dstY: flat.dstY,
            dstMemoryType: flat.dstMemoryType,
            dstHost: flat.dstHost,
            dstDevice: flat.dstDevice,
            dstArray: flat.dstArray,
            dstPitch: flat.dstPitch,
            dstHeight: flat.dstY.saturating_add(flat.Height),
            WidthInBytes: flat.WidthInBytes,
            Height: flat.Height,
            Depth: 1,
            ..Default::default()
        })
    }
}

/// A call to `cuMemcpyWithAttributesAsync`, which CUDA 13.2 defines as a batch of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AttributedCopy {
    pub to: DevicePtr,
    pub from: DevicePtr,
    pub len: usize,
    pub attributes: *const CUmemcpyAttributes,
    pub stream: CopyStream,
}

impl AttributedCopy {
    /// The result points into `self`.
    #[inline]
    pub fn as_batch(&self) -> BatchCopy {
        BatchCopy {
            to: &self.to,
            from: &self.from,
            lens: &self.len,
            count: 1,
            attributes: self.attributes,
            attribute_starts: const { &0 },
            attribute_count: 1,
            failed_index: ptr::null_mut(),
            stream: self.stream,
        }
    }
}

/// A call to `cuMemcpyBatchAsync`. Its pointers are the program's, and may be null.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchCopy {
    pub to: *const DevicePtr,
    pub from: *const DevicePtr,
    pub lens: *const usize,
    pub count: usize,
    pub attributes: *const CUmemcpyAttributes,
    /// For each item of `attributes`, the index of the first copy that it applies to.
    pub attribute_starts: *const usize,
    pub attribute_count: usize,
    /// Null for CUDA 13's `_v2`, which has no such parameter.
    pub failed_index: *mut usize,
    pub stream: CopyStream,
}

impl BatchCopy {
    /// Returns the destinations, sources and lengths, unless an array is null or empty.
    ///
    /// # Safety
    /// Each of the three must be null or hold `count` items.
    #[inline]
    pub unsafe fn arrays(&self) -> Option<(&[DevicePtr], &[DevicePtr], &[usize])> {
        let Self { to, from, lens, count, .. } = *self;
        // SAFETY: the caller guarantees the lengths.
        unsafe { Some((array(to, count)?, array(from, count)?, array(lens, count)?)) }
    }

    /// Returns the attributes and their starts, unless an array is null or empty.
    ///
    /// # Safety
    /// Each of the two must be null or hold `attribute_count` items.
    pub unsafe fn attribute_arrays(&self) -> Option<(&[CUmemcpyAttributes], &[usize])> {
        let count = self.attribute_count;
        // SAFETY: the caller guarantees the lengths.
        unsafe { Some((array(self.attributes, count)?, array(self.attribute_starts, count)?)) }
    }
}

/// # Safety
/// `start` must be null or point to `len` items that outlive the result.
#[inline]
unsafe fn array<'a, T>(start: *const T, len: usize) -> Option<&'a [T]> {
    // SAFETY: the pointer is not null, so the caller guarantees it.
    (len > 0 && !start.is_null()).then(|| unsafe { slice::from_raw_parts(start, len) })
}
