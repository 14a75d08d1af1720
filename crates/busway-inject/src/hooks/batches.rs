//! `cuMemcpyBatchAsync`, through which cuDF sends plain copies. CUDA 13's `_v2` has no `failed_index`.

use std::slice;

use busway::{Bypass, Direction, Transfer, Waiting};
use busway_cuda::{
    DevicePtr, StreamRef,
    sys::{CUmemcpyAttributes, CUmemcpyFlags, CUmemcpySrcAccessOrder, CUresult, CUstream},
};

use super::stream_or;
use crate::{
    blocking,
    takeover::{self, Request},
};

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

    /// The destinations, sources and lengths, unless one is missing.
    unsafe fn arrays(&self) -> Option<(&[DevicePtr], &[DevicePtr], &[usize])> {
        let Self { to, from, lens, count, .. } = *self;
        // SAFETY: the program passed arrays of `count` items.
        (count > 0 && !to.is_null() && !from.is_null() && !lens.is_null()).then(|| unsafe {
            (
                slice::from_raw_parts(to, count),
                slice::from_raw_parts(from, count),
                slice::from_raw_parts(lens, count),
            )
        })
    }

    /// Makes all of the copies, or says why the driver must make them all.
    unsafe fn take_over(
        &self,
        (to, from, lens): (&[DevicePtr], &[DevicePtr], &[usize]),
    ) -> Result<(), Bypass> {
        match lens.iter().filter(|&&len| len >= Transfer::MIN_LEN).count() {
            0 => return Err(Bypass::Small),
            large if large < self.count => return Err(Bypass::Batch),
            _ => {}
        }
        takeover::attempt(|| {
            // SAFETY: passed on from the caller.
            let direction = unsafe { self.blocking_direction() };
            let (stream, waiting) = (self.stream, blocking::waiting(Waiting::Bounded));
            let admit = |index: usize| {
                let (to, from, len) = (to[index], from[index], lens[index]);
                let copy = Request { to, from, len, direction: None, stream, waiting }.admit()?;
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
                let Some(arrays) = (unsafe { batch.arrays() }) else { return driver() };
                // SAFETY: as above.
                let outcome = unsafe { batch.take_over(arrays) };
                // SAFETY: the program passed null or a place for the index.
                $(if let (Ok(()), Some(index)) = (outcome, unsafe { $failed_index.as_mut() }) { *index = usize::MAX; })?
                let total = arrays.2.iter().fold(0usize, |total, &len| total.saturating_add(len));
                takeover::finish(outcome, total, stream, driver)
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
