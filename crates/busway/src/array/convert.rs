//! Narrows elements. Floats round to the nearest, through float32 as in PyTorch; integers must fit.

use std::slice;

use half::{bf16, f16, slice::HalfFloatSliceExt};

use busway_tensors::Dtype::{self, *};

/// Converts `count` elements, and says whether all fitted. Both ranges must be valid and apart,
/// and `to` aligned.
pub type Convert = unsafe fn(from: *const u8, to: *mut u8, count: usize) -> bool;

pub fn between(from: Dtype, to: Dtype) -> Option<Convert> {
    macro_rules! each {
        ($from:ty, $to:ty, $one:expr) => {
            // SAFETY: passed on from the caller of the `Convert`.
            |from, to, count| unsafe { map::<$from, $to>(from, to, count, $one) }
        };
    }
    macro_rules! integers {
        ($all:tt) => { integers!($all $all) };
        ([$($dtype:ident $type:ty),*] $all:tt) => {
            match from { $($dtype => integers!($type, $all),)* _ => return None }
        };
        ($from:ty, [$($dtype:ident $type:ty),*]) => {
            match to {
                $($dtype => each!($from, $type, |value| (value as $type, <$type>::try_from(value).is_ok())),)*
                _ => return None,
            }
        };
    }
    Some(match (from, to) {
        _ if to.size() > from.size() => return None,
        (F64, F32) => each!(f64, f32, |value| (value as f32, true)),
        (C128, C64) => each!([f64; 2], [f32; 2], |value| (value.map(|part| part as f32), true)),
        (F64, Bf16) => each!(f64, bf16, |value| (bf16::from_f32(value as f32), true)),
        (F32, Bf16) => each!(f32, bf16, |value| (bf16::from_f32(value), true)),
        (F16, Bf16) => each!(f16, bf16, |value| (bf16::from_f32(value.to_f32_const()), true)),
        (F64, F16) => to_f16::<f64>,
        (F32, F16) => to_f16::<f32>,
        (Bf16, F16) => to_f16::<bf16>,
        _ => integers!([I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64]),
    })
}

unsafe fn map<A, B>(
    from: *const u8,
    to: *mut u8,
    count: usize,
    one: impl Fn(A) -> (B, bool),
) -> bool {
    #[inline(always)]
    unsafe fn plain<A, B>(
        from: *const A,
        to: *mut B,
        count: usize,
        one: impl Fn(A) -> (B, bool),
    ) -> bool {
        let mut all_fit = true;
        for at in 0..count {
            // SAFETY: passed on from the caller.
            unsafe {
                let (value, fits) = one(from.add(at).read_unaligned());
                to.add(at).write(value);
                all_fit &= fits;
            }
        }
        all_fit
    }
    #[target_feature(enable = "avx2")]
    unsafe fn wide<A, B>(
        from: *const A,
        to: *mut B,
        count: usize,
        one: impl Fn(A) -> (B, bool),
    ) -> bool {
        // SAFETY: passed on from the caller.
        unsafe { plain(from, to, count, one) }
    }
    // SAFETY: passed on from the caller, and the wide loop runs only where it is supported.
    unsafe {
        match is_x86_feature_detected!("avx2") {
            true => wide(from.cast(), to.cast(), count, one),
            false => plain(from.cast(), to.cast(), count, one),
        }
    }
}

/// Through a slice of float32, for which `half` uses the processor's own instruction.
unsafe fn to_f16<A: Into<f64>>(from: *const u8, to: *mut u8, count: usize) -> bool {
    let mut floats = [0f32; 512];
    for done in (0..count).step_by(floats.len()) {
        let len = floats.len().min(count - done);
        // SAFETY: passed on from the caller.
        unsafe {
            let from = from.add(done * size_of::<A>());
            map(from, floats.as_mut_ptr().cast(), len, |value: A| (value.into() as f32, true));
            let to = to.cast::<f16>().add(done);
            to.write_bytes(0, len);
            slice::from_raw_parts_mut(to, len).convert_from_f32_slice(&floats[..len]);
        }
    }
    true
}
