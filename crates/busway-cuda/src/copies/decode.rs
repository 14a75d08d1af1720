//! Decodes the parameters that CUPTI passes to a callback for a copy function.

use std::ffi::c_void;

use super::arguments::{AttributedCopy, BatchCopy, LinearCopy, StridedCopy};
use crate::{
    copy_functions,
    sys::{Api, CUresult},
};

/// A call to any of the driver's copy functions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CopyCall {
    Linear(LinearCopy),
    Strided(StridedCopy),
    Batch(BatchCopy),
    Attributed(AttributedCopy),
}

impl CopyCall {
    /// Returns `None` if `function` is not a known copy function, or if `params` is null.
    ///
    /// # Safety
    /// `params` must be null or point to a C struct that holds the function's parameters in order.
    pub unsafe fn decode(function: &str, params: *const c_void) -> Option<Self> {
        macro_rules! decode_family {
            ($(fn $name:ident($($argument:ident: $type:ty),*) $copy:block)*) => {
                match function {
                    $(stringify!($name) => {
                        // This makes the compiler check the signature against the bindings.
                        const _: fn(&Api) -> Option<unsafe extern "C" fn($($type),*) -> CUresult> =
                            |api| api.$name;

                        #[repr(C)]
                        struct Params { $($argument: $type),* }

                        // SAFETY: the caller passes null or this function's parameters.
                        unsafe { params.cast::<Params>().as_ref() }.map(|&Params { $($argument),* }| $copy)
                    })*
                    _ => None,
                }
            };
        }
        copy_functions!(linear, decode_family)
            .map(Self::Linear)
            .or_else(|| copy_functions!(strided, decode_family).map(Self::Strided))
            .or_else(|| copy_functions!(batch, decode_family).map(Self::Batch))
            .or_else(|| copy_functions!(attributed, decode_family).map(Self::Attributed))
    }
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;
    use crate::{
        StreamRef,
        copies::{CopyKind, CopyStream, StridedShape},
    };

    fn decode(function: &str, words: &[u64]) -> Option<CopyCall> {
        // SAFETY: each test passes one word for each of the function's parameters.
        unsafe { CopyCall::decode(function, words.as_ptr().cast()) }
    }

    fn on_stream(stream: usize) -> CopyStream {
        CopyStream::asynchronous(ptr::without_provenance_mut(stream), StreamRef::LEGACY)
    }

    #[test]
    fn a_null_stream_is_the_default_stream_of_the_function() {
        let linear = |kind, stream| {
            Some(CopyCall::Linear(LinearCopy { to: 10, from: 20, len: 30, kind, stream }))
        };
        let (h2d, d2h) = (CopyKind::HostToDevice, CopyKind::DeviceToHost);
        let per_thread = CopyStream::blocking(StreamRef::PER_THREAD);
        assert_eq!(decode("cuMemcpy_ptds", &[10, 20, 30]), linear(CopyKind::Inferred, per_thread));
        for (function, stream, expected) in [
            ("cuMemcpyHtoDAsync_v2", 0, linear(h2d, on_stream(1))),
            ("cuMemcpyHtoDAsync_v2_ptsz", 0, linear(h2d, on_stream(2))),
            ("cuMemcpyDtoHAsync_v2_ptsz", 77, linear(d2h, on_stream(77))),
        ] {
            assert_eq!(decode(function, &[10, 20, 30, stream]), expected);
        }
    }

    #[test]
    fn both_versions_of_a_batch_find_their_stream() {
        for (function, words, failed_index) in [
            ("cuMemcpyBatchAsync", &[8, 16, 24, 4, 32, 40, 1, 48, 77][..], 48),
            ("cuMemcpyBatchAsync_v2", &[8, 16, 24, 4, 32, 40, 1, 77], 0),
        ] {
            let Some(CopyCall::Batch(batch)) = decode(function, words) else {
                panic!("{function}")
            };
            assert_eq!((batch.count, batch.attribute_count), (4, 1));
            assert_eq!((batch.failed_index.addr(), batch.stream), (failed_index, on_stream(77)));
        }
    }

    #[test]
    fn a_copy_with_attributes_is_a_batch_of_one() {
        let call = decode("cuMemcpyWithAttributesAsync_ptsz", &[10, 20, 30, 8, 0]);
        let Some(CopyCall::Attributed(copy)) = call else { panic!("{call:?}") };
        let batch = copy.as_batch();
        // SAFETY: the batch points into `copy`.
        assert_eq!(unsafe { batch.arrays() }, Some((&[10][..], &[20][..], &[30][..])));
        assert_eq!((batch.attributes.addr(), batch.stream), (8, on_stream(2)));
    }

    #[test]
    fn only_copy_functions_with_parameters_are_decoded() {
        let shape = StridedShape::TwoD(ptr::without_provenance(8));
        let strided = CopyCall::Strided(StridedCopy { shape, stream: on_stream(77) });
        assert_eq!(decode("cuMemcpy2DAsync_v2", &[8, 77]), Some(strided));
        assert_eq!(decode("cuMemFree_v2", &[8]), None);
        // SAFETY: null parameters are allowed.
        assert_eq!(unsafe { CopyCall::decode("cuMemcpy", ptr::null()) }, None);
    }
}
