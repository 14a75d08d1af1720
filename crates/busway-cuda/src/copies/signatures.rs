//! The signatures of the driver's copy functions. `decode.rs` checks each against the bindings.

/// Invokes the macro `$callback` with every function of one family: `linear`, `strided`, `batch`
/// or `attributed`.
///
/// Each function is passed as `fn name(argument: Type, ...) { ... }`. The block gathers the arguments
/// into the family's type, such as a [`LinearCopy`](crate::copies::LinearCopy).
#[macro_export]
macro_rules! copy_functions {
    (linear, $callback:ident) => {
        $crate::copy_functions! { @expand $callback default
            cuMemcpy cuMemcpy_ptds
            (to: $crate::DevicePtr, from: $crate::DevicePtr, len: usize)
            => LinearCopy { to, from, len, kind: Inferred, stream: CopyStream::blocking(default) };

            cuMemcpyAsync cuMemcpyAsync_ptsz
            (to: $crate::DevicePtr, from: $crate::DevicePtr, len: usize, stream: $crate::sys::CUstream)
            => LinearCopy { to, from, len, kind: Inferred, stream: CopyStream::asynchronous(stream, default) };

            cuMemcpyHtoD_v2 cuMemcpyHtoD_v2_ptds
            (to: $crate::DevicePtr, from: *const ::std::ffi::c_void, len: usize)
            => LinearCopy { to, from: from as u64, len, kind: HostToDevice, stream: CopyStream::blocking(default) };

            cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2_ptsz
            (to: $crate::DevicePtr, from: *const ::std::ffi::c_void, len: usize, stream: $crate::sys::CUstream)
            => LinearCopy { to, from: from as u64, len, kind: HostToDevice, stream: CopyStream::asynchronous(stream, default) };

            cuMemcpyDtoH_v2 cuMemcpyDtoH_v2_ptds
            (to: *mut ::std::ffi::c_void, from: $crate::DevicePtr, len: usize)
            => LinearCopy { to: to as u64, from, len, kind: DeviceToHost, stream: CopyStream::blocking(default) };

            cuMemcpyDtoHAsync_v2 cuMemcpyDtoHAsync_v2_ptsz
            (to: *mut ::std::ffi::c_void, from: $crate::DevicePtr, len: usize, stream: $crate::sys::CUstream)
            => LinearCopy { to: to as u64, from, len, kind: DeviceToHost, stream: CopyStream::asynchronous(stream, default) };
        }
    };
    (strided, $callback:ident) => {
        $crate::copy_functions! { @expand $callback default
            cuMemcpy2D_v2 cuMemcpy2D_v2_ptds
            (shape: *const $crate::sys::CUDA_MEMCPY2D)
            => StridedCopy { shape: TwoD(shape), stream: CopyStream::blocking(default) };

            cuMemcpy2DUnaligned_v2 cuMemcpy2DUnaligned_v2_ptds
            (shape: *const $crate::sys::CUDA_MEMCPY2D)
            => StridedCopy { shape: TwoD(shape), stream: CopyStream::blocking(default) };

            cuMemcpy2DAsync_v2 cuMemcpy2DAsync_v2_ptsz
            (shape: *const $crate::sys::CUDA_MEMCPY2D, stream: $crate::sys::CUstream)
            => StridedCopy { shape: TwoD(shape), stream: CopyStream::asynchronous(stream, default) };

            cuMemcpy3D_v2 cuMemcpy3D_v2_ptds
            (shape: *const $crate::sys::CUDA_MEMCPY3D)
            => StridedCopy { shape: ThreeD(shape), stream: CopyStream::blocking(default) };

            cuMemcpy3DAsync_v2 cuMemcpy3DAsync_v2_ptsz
            (shape: *const $crate::sys::CUDA_MEMCPY3D, stream: $crate::sys::CUstream)
            => StridedCopy { shape: ThreeD(shape), stream: CopyStream::asynchronous(stream, default) };
        }
    };
    (batch, $callback:ident) => {
        $crate::copy_functions! { @expand $callback default
            cuMemcpyBatchAsync cuMemcpyBatchAsync_ptsz
            (
                to: *mut $crate::DevicePtr, from: *mut $crate::DevicePtr, lens: *mut usize, count: usize,
                attributes: *mut $crate::sys::CUmemcpyAttributes, attribute_starts: *mut usize,
                attribute_count: usize, failed_index: *mut usize, stream: $crate::sys::CUstream
            )
            => BatchCopy {
                to, from, lens, count, attributes, attribute_starts, attribute_count, failed_index,
                stream: CopyStream::asynchronous(stream, default),
            };

            cuMemcpyBatchAsync_v2 cuMemcpyBatchAsync_v2_ptsz
            (
                to: *mut $crate::DevicePtr, from: *mut $crate::DevicePtr, lens: *mut usize, count: usize,
                attributes: *mut $crate::sys::CUmemcpyAttributes, attribute_starts: *mut usize,
                attribute_count: usize, stream: $crate::sys::CUstream
            )
            => BatchCopy {
                to, from, lens, count, attributes, attribute_starts, attribute_count,
                failed_index: ::std::ptr::null_mut(), stream: CopyStream::asynchronous(stream, default),
            };
        }
    };
    (attributed, $callback:ident) => {
        $crate::copy_functions! { @expand $callback default
            cuMemcpyWithAttributesAsync cuMemcpyWithAttributesAsync_ptsz
            (
                to: $crate::DevicePtr, from: $crate::DevicePtr, len: usize,
                attributes: *mut $crate::sys::CUmemcpyAttributes, stream: $crate::sys::CUstream
            )
            => AttributedCopy { to, from, len, attributes, stream: CopyStream::asynchronous(stream, default) };
        }
    };
    // Each function is exported twice: for the legacy default stream, and for the per-thread one.
    (@expand $callback:ident $default:ident $($legacy:ident $per_thread:ident $arguments:tt => $copy:expr;)*) => {
        $callback! {$(
            fn $legacy $arguments { $crate::copy_functions!(@gather $default = LEGACY, $copy) }
            fn $per_thread $arguments { $crate::copy_functions!(@gather $default = PER_THREAD, $copy) }
        )*}
    };
    (@gather $default:ident = $stream:ident, $copy:expr) => {{
        #[allow(unused_imports)]
        use $crate::copies::{AttributedCopy, BatchCopy, CopyKind::*, CopyStream, LinearCopy, StridedCopy, StridedShape::*};
        let $default = $crate::StreamRef::$stream;
        $copy
    }};
}
