//! A block: up to [`BLOCK`] bytes of elements, which are packed together.
//!
//! | part | holds |
//! | --- | --- |
//! | 16 bits | how many values follow |
//! | 16 bits | one if it is sparse |
//! | 64 bits | the base |
//! | a plane, if it is sparse | a bit for each element that is not zero. Only those have values. |
//! | a plane for each byte of an element | that byte of each value, from the lowest |
//!
//! An integer's value is its distance from the base, which leaves small ones a single plane. A
//! float's is rotated by a bit, which makes the exponent of a bfloat16 or float32 a plane of its own.

use busway_cuda::unpack::BLOCK;
use busway_tensors::{Dtype, Kind};
use bytemuck::Pod;
use num_traits::{AsPrimitive, PrimInt, WrappingSub};

use super::plane;

const HEADER: usize = 12;
/// The largest size of a packed block, with the slack that its writer needs.
pub const MAX_SIZE: usize = HEADER + BLOCK + BLOCK / 8 + 9 * plane::SLACK;

/// What packing needs to know of a type. A complex number is two elements.
#[derive(Debug, Clone, Copy)]
pub struct Element {
    pub width: usize,
    pub rotation: u32,
    kind: Kind,
}

impl Element {
    pub fn of(dtype: Dtype) -> Self {
        let kind = dtype.kind();
        let width = dtype.size() / if kind == Kind::Complex { 2 } else { 1 };
        Self { width, rotation: u32::from(matches!(kind, Kind::Float | Kind::Complex)), kind }
    }
}

/// A thread's working memory for packing.
pub struct Scratch {
    values: [u64; BLOCK / 8],
    plane: [u8; BLOCK],
    bitmap: [u64; BLOCK / 64],
}

impl Scratch {
    pub const EMPTY: Self =
        Self { values: [0; BLOCK / 8], plane: [0; BLOCK], bitmap: [0; BLOCK / 64] };

    /// `input` is aligned for its elements. Returns how many bytes it wrote, which is whole words.
    pub fn pack(&mut self, input: &[u8], element: Element, out: &mut [u8; MAX_SIZE]) -> usize {
        #[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
        fn with_avx2(
            scratch: &mut Scratch,
            input: &[u8],
            element: Element,
            out: &mut [u8],
        ) -> usize {
            scratch.pack_any(input, element, out)
        }
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") {
            // SAFETY: a processor with those two has the others.
            return unsafe { with_avx2(self, input, element, out) };
        }
        self.pack_any(input, element, out)
    }

    #[inline(always)]
    fn pack_any(&mut self, input: &[u8], element: Element, out: &mut [u8]) -> usize {
        match element.width {
            1 => self.pack_as::<i8>(bytemuck::cast_slice(input), element, out),
            2 => self.pack_as::<i16>(bytemuck::cast_slice(input), element, out),
            4 => self.pack_as::<i32>(bytemuck::cast_slice(input), element, out),
            _ => self.pack_as::<i64>(bytemuck::cast_slice(input), element, out),
        }
    }

    #[inline(always)]
    fn pack_as<T>(&mut self, input: &[T], element: Element, out: &mut [u8]) -> usize
    where
        T: Pod + PrimInt + WrappingSub + AsPrimitive<u8> + AsPrimitive<u64>,
    {
        let zeros: u16 = input.iter().map(|value| u16::from(value.is_zero())).sum();
        let is_sparse = element.kind == Kind::Bool || 4 * usize::from(zeros) >= input.len();
        let (count, mut end) = (input.len() - if is_sparse { zeros.into() } else { 0 }, HEADER);
        let values = if is_sparse {
            let bitmap = mark_present(input, &mut self.plane, &mut self.bitmap);
            end += plane::write(
                &bytemuck::cast_slice(bitmap)[..input.len().div_ceil(8)],
                &mut out[end..],
            );
            gather(input, bitmap, &mut bytemuck::cast_slice_mut(&mut self.values)[..count])
        } else {
            input
        };
        let least = || values.iter().copied().reduce(T::min);
        let base = (element.kind == Kind::Integer).then(least).flatten().unwrap_or(T::zero());
        let stored = |value: &T| {
            if element.rotation == 0 { value.wrapping_sub(&base) } else { value.rotate_left(1) }
        };
        let first = values.first().map_or(T::zero(), stored);
        let varying = values.iter().fold(T::zero(), |bits, value| bits | (stored(value) ^ first));
        for shift in (0..size_of::<T>()).map(|byte| 8 * byte) {
            let byte_of = |value: T| -> u8 { (value >> shift).as_() };
            if byte_of(varying) == 0 {
                end += plane::write_constant(byte_of(first), &mut out[end..]);
                continue;
            }
            self.plane
                .iter_mut()
                .zip(values)
                .for_each(|(byte, value)| *byte = byte_of(stored(value)));
            end += plane::write(&self.plane[..count], &mut out[end..]);
        }
        out[..4].copy_from_slice(&(count as u32 | u32::from(is_sparse) << 16).to_le_bytes());
        out[4..HEADER].copy_from_slice(&AsPrimitive::<u64>::as_(base).to_le_bytes());
        end
    }
}

#[inline(always)]
fn mark_present<'a, T: PrimInt>(
    input: &[T],
    flags: &mut [u8; BLOCK],
    bitmap: &'a mut [u64],
) -> &'a [u64] {
    /// Moves the lowest bit of each byte into the highest byte.
    const GATHERING: u64 = 0x0102_0408_1020_4080;
    let (flags, bitmap) =
        (&mut flags[..input.len().next_multiple_of(64)], &mut bitmap[..input.len().div_ceil(64)]);
    flags[input.len()..].fill(0);
    flags.iter_mut().zip(input).for_each(|(flag, value)| *flag = u8::from(!value.is_zero()));
    for (byte, &flags) in
        bytemuck::cast_slice_mut::<_, u8>(bitmap).iter_mut().zip(flags.as_chunks().0)
    {
        *byte = (u64::from_le_bytes(flags).wrapping_mul(GATHERING) >> 56) as u8;
    }
    bitmap
}

/// The values that are not zero. If they are all equal, as in a mask, it gives only the first.
#[inline(always)]
fn gather<'a, T: PrimInt>(input: &[T], bitmap: &[u64], values: &'a mut [T]) -> &'a [T] {
    let any = input.iter().fold(T::zero(), |bits, &value| bits | value);
    let is_mask =
        input.iter().fold(true, |is_mask, &value| is_mask & (value.is_zero() | (value == any)));
    if is_mask && !values.is_empty() {
        values[0] = any;
        return &values[..1];
    }
    let mut count = 0;
    for (group, mut bits) in input.chunks(64).zip(bitmap.iter().copied()) {
        while bits != 0 {
            values[count] = group[bits.trailing_zeros() as usize];
            (count, bits) = (count + 1, bits & (bits - 1));
        }
    }
    values
}

/// Fills `out` from the block at the start of `input`. Tests compare the GPU's kernel with this.
pub fn unpack(input: &[u8], element: Element, out: &mut [u8]) {
    let (count, is_sparse) = (usize::from(u16::from_le_bytes([input[0], input[1]])), input[2] == 1);
    let base = bytemuck::pod_read_unaligned::<u64>(&input[4..HEADER]);
    let (mut input, mut bitmap, mut planes) = (&input[HEADER..], [u8::MAX; BLOCK / 8], [0; BLOCK]);
    let width = element.width;
    if is_sparse {
        input = plane::read(input, &mut bitmap[..(out.len() / width).div_ceil(8)]);
    }
    for byte in 0..width {
        input = plane::read(input, &mut planes[byte * count..][..count]);
    }
    let mut next_value = 0;
    for (index, place) in out.chunks_mut(width).enumerate() {
        let mut value = 0;
        if bitmap[index / 8] >> (index % 8) & 1 == 1 {
            let bytes =
                (0..width).map(|byte| u64::from(planes[byte * count + next_value]) << (8 * byte));
            value = bytes.sum::<u64>().wrapping_add(base);
            if element.rotation == 1 {
                value = value >> 1 | (value & 1) << (8 * width - 1);
            }
            next_value += 1;
        }
        place.iter_mut().zip(value.to_le_bytes()).for_each(|(place, byte)| *place = byte);
    }
}
