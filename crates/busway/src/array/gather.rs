//! Gathers a strided array's elements.

use std::{
    arch::x86_64::{_MM_HINT_T0, _mm_prefetch},
    ptr,
};

use busway_tensors::{Axes, Layout};

#[derive(Debug, Clone, Copy)]
struct Axis {
    len: usize,
    stride: isize,
}

/// The fewest axes that visit an array's elements in a wanted order, from the innermost.
#[derive(Debug)]
pub struct Gather {
    axes: Vec<Axis>,
    element: usize,
}

impl Gather {
    /// Visits `from` in the order of `to`. `None` if `from` is contiguous in that order.
    pub fn new(from: &Layout, to: &Layout) -> Option<Self> {
        if from.is_row_major() && to.is_row_major() {
            return None;
        }
        let mut axes = Axes::<Axis>::new();
        for axis in to.order().into_iter().rev().filter(|&axis| from.shape()[axis] != 1) {
            let (len, stride) = (from.shape()[axis], from.strides()[axis]);
            match axes.last_mut() {
                Some(inner) if inner.stride * inner.len as isize == stride => inner.len *= len,
                _ => axes.push(Axis { len, stride }),
            }
        }
        let element = from.dtype().size();
        let is_flat = axes.len() <= 1 && axes.iter().all(|axis| axis.stride == element as isize);
        (!is_flat && from.size() > 0).then(|| Self { axes: axes.into_vec(), element })
    }

    /// Copies `count` elements, from number `first` on, of the array that starts at `array`.
    ///
    /// # Safety
    /// The array must have those elements, and `to` room for them.
    pub unsafe fn run(&self, array: *const u8, first: usize, count: usize, to: *mut u8) {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.element {
                1 => self.gather_as::<u8>(array, first, count, to.cast()),
                2 => self.gather_as::<u16>(array, first, count, to.cast()),
                4 => self.gather_as::<u32>(array, first, count, to.cast()),
                8 => self.gather_as::<u64>(array, first, count, to.cast()),
                _ => self.gather_as::<u128>(array, first, count, to.cast()),
            }
        }
    }

    unsafe fn gather_as<T>(&self, array: *const u8, first: usize, count: usize, to: *mut T) {
        let (row, outer) = (self.axes[0], &self.axes[1..]);
        let (mut column, mut rest) = (first % row.len, first / row.len);
        let (mut index, mut row_start) = ([0; 64], array);
        for (axis, index) in outer.iter().zip(&mut index) {
            (*index, rest) = (rest % axis.len, rest / axis.len);
            row_start = row_start.wrapping_offset(*index as isize * axis.stride);
        }
        let mut done = 0;
        while done < count {
            let run = (row.len - column).min(count - done);
            // SAFETY: the run is within one of the caller's rows, and within its destination.
            unsafe {
                let (from, to) = (row_start.offset(column as isize * row.stride), to.add(done));
                if row.stride == size_of::<T>() as isize && run > 4 {
                    ptr::copy_nonoverlapping(from, to.cast(), run * size_of::<T>());
                } else {
                    gather_run(from, row.stride, to, run);
                }
            }
            (done, column) = (done + run, 0);
            for (axis, index) in outer.iter().zip(&mut index) {
                (*index, row_start) = (*index + 1, row_start.wrapping_offset(axis.stride));
                if *index < axis.len {
                    break;
                }
                *index = 0;
                row_start = row_start.wrapping_offset(-axis.stride * axis.len as isize);
            }
        }
    }
}

/// # Safety
/// `from` must have `count` elements at that stride, and `to` room for them.
unsafe fn gather_run<T>(from: *const u8, stride: isize, to: *mut T, count: usize) {
    const GROUP: usize = 8;
    /// Without software prefetch, one load for each element keeps too few cache misses in flight.
    const AHEAD: isize = 256;
    let place = |at: usize| from.wrapping_offset(at as isize * stride);
    // SAFETY: passed on from the caller.
    let copy = |at| unsafe { to.add(at).write_unaligned(place(at).cast::<T>().read_unaligned()) };
    let grouped = count - count % GROUP;
    for first in (0..grouped).step_by(GROUP) {
        let due = place(first).wrapping_offset(stride.wrapping_mul(AHEAD));
        // SAFETY: a prefetch cannot fault.
        unsafe { _mm_prefetch(due.cast(), _MM_HINT_T0) };
        (0..GROUP).for_each(|at| copy(first + at));
    }
    (grouped..count).for_each(copy);
}
