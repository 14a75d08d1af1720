//! `cuMemcpyBatchAsync`, through which cuDF sends plain copies. CUDA 13's `_v2` has no `failed_index`.

use std::slice;

use busway::{Bypass, Direction, Transfer, Waiting};
use busway_cuda::{
    DevicePtr, StreamRef,
    sys::{CUmemcpyAttributes, CUmemcpyFlags, CUmemcpySrcAccessOrder, CUresult, CUstream},
};

use super::stream_or;
use crate::takeover::{self, Request};

struct Batch {
    to: *const DevicePtr,
    from: *const DevicePtr,
    lens: *const usize,
    count: usize,
    attributes: *const CUmemcpyAttributes,
    attribute_starts: *const usize,
    attribute_count: usize,
    stream: StreamRef<'static>,
}

impl Batch {
    /// The one direction in which the driver would block until the batch is done. In the other it
    /// returns early, and staging would make the program wait. Anything unusual gives `None`, so that
    /// the driver alone judges whether it is an error.
    unsafe fn blocking_direction(&self) -> Option<Direction> {
        // SAFETY: the program passed arrays of `attribute_count` items.
        let attributes = unsafe {
            if self.attribute_count != 1 || *self.attribute_starts.as_ref()? != 0 {
                return None;
            }
            self.attributes.as_ref()?
        };
        let is_plain = self.stream != StreamRef::LEGACY
            && attributes.flags & !CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE.0 == 0
            && attributes.srcLocHint.type_.0 == 0
            && attributes.dstLocHint.type_.0 == 0;
        match attributes.srcAccessOrder {
            _ if !is_plain => None,
            CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM => Some(Direction::Upload),
            CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL => {
                Some(Direction::Download)
            }
            _ => None,
        }
    }

    /// Makes all of the copies and returns true, or returns false to have the driver make them all.
    unsafe fn take_over(&self) -> bool {
        if self.count == 0 || self.to.is_null() || self.from.is_null() || self.lens.is_null() {
            return false;
        }
        // SAFETY: the program passed arrays of `count` items.
        let (to, from, lens) = unsafe {
            let count = self.count;
            (
                slice::from_raw_parts(self.to, count),
                slice::from_raw_parts(self.from, count),
                slice::from_raw_parts(self.lens, count),
            )
        };
        let total = lens.iter().fold(0usize, |total, &len| total.saturating_add(len));
        match lens.iter().filter(|&&len| len >= Transfer::MIN_LEN).count() {
            0 => return takeover::leave(Bypass::Small, total),
            large if large < self.count => return takeover::leave(Bypass::Batch, total),
            _ => {}
        }
        takeover::attempt(total, || {
            // SAFETY: passed on from the caller.
            let direction = unsafe { self.blocking_direction() };
            let admit = |index: usize| {
                let (to, from, len, stream) = (to[index], from[index], lens[index], self.stream);
                let copy =
                    Request { to, from, len, direction: None, stream, waiting: Waiting::Allowed }
                        .admit()?;
                if Some(copy.direction) == direction { Ok(copy) } else { Err(Bypass::Batch) }
            };
            let copies = (0..self.count).map(admit).collect::<Result<Vec<_>, _>>()?;
            // SAFETY: passed on from the caller.
            copies.iter().try_for_each(|copy| unsafe { takeover::stage(copy) })
        })
    }
}

/// Gives each name the hook of a batch with this default stream, with or without `failed_index`.
macro_rules! batch_hooks {
    ($($name:ident $default:ident $($failed_index:ident)?,)*) => {
        driver_hooks! {$(
            fn $name(
                to: *mut DevicePtr, from: *mut DevicePtr, lens: *mut usize, count: usize,
                attributes: *mut CUmemcpyAttributes, attribute_starts: *mut usize, attribute_count: usize,
                $($failed_index: *mut usize,)? stream: CUstream,
            ) [driver] {
                let stream = stream_or(stream, StreamRef::$default);
                let batch = Batch { to, from, lens, count, attributes, attribute_starts, attribute_count, stream };
                // SAFETY: these are the program's arguments.
                if !unsafe { batch.take_over() } {
                    return driver();
                }
                // SAFETY: the program passed null or a place for the index.
                $(if let Some(index) = unsafe { $failed_index.as_mut() } { *index = usize::MAX; })?
                CUresult::CUDA_SUCCESS
            }
        )*}
    };
}

batch_hooks! {
    cuMemcpyBatchAsync LEGACY failed_index,
    cuMemcpyBatchAsync_ptsz PER_THREAD failed_index,
    cuMemcpyBatchAsync_v2 LEGACY,
    cuMemcpyBatchAsync_v2_ptsz PER_THREAD,
}
