//! Hooks for `cuMemcpyBatchAsync`, through which cuDF sends plain copies.

use busway::{Bypass, Direction, Transfer, Waiting};
use busway_cuda::{
    DevicePtr, StreamRef,
    copies::BatchCopy,
    sys::{CUmemcpyFlags, CUmemcpySrcAccessOrder, CUresult},
};

use super::copies::copy_hooks;
use crate::{
    blocking,
    takeover::{self, Request},
};

struct Batch {
    arguments: BatchCopy,
    stream: StreamRef<'static>,
}

impl Batch {
    /// The one direction in which the driver would block until the batch is done. In the other it
    /// returns early, and staging would make the program wait. Anything unusual gives `None`, so that
    /// the driver alone judges whether it is an error.
    unsafe fn blocking_direction(&self) -> Option<Direction> {
        let BatchCopy { attributes, attribute_starts, attribute_count, .. } = self.arguments;
        // SAFETY: the program passed arrays of `attribute_count` items.
        let attributes = unsafe {
            if attribute_count != 1 || *attribute_starts.as_ref()? != 0 {
                return None;
            }
            attributes.as_ref()?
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

    /// Makes all of the copies, or says why the driver must make them all.
    unsafe fn take_over(
        &self,
        (to, from, lens): (&[DevicePtr], &[DevicePtr], &[usize]),
    ) -> Result<(), Bypass> {
        if total_len(lens) < Transfer::MIN_LEN {
            return Err(Bypass::Small);
        }
        takeover::attempt(|| {
            let (stream, waiting) = (self.stream, blocking::waiting(Waiting::Bounded));
            let pageable = |index: usize| {
                let (to, from, len) = (to[index], from[index], lens[index]);
                Request { to, from, len, direction: None, stream, waiting }.transfer()
            };
            let large = lens.iter().filter(|&&len| len >= Transfer::MIN_LEN).count();
            if large < lens.len() {
                // The longest copy gives the reason, so that pinned memory is not shown as a missed gain.
                (0..lens.len()).max_by_key(|&index| lens[index]).map(pageable).transpose()?;
                return Err(if large == 0 { Bypass::Small } else { Bypass::Batch });
            }
            // SAFETY: passed on from the caller.
            let direction = unsafe { self.blocking_direction() };
            let transfer = |index: usize| {
                let copy = pageable(index)?;
                if Some(copy.direction) == direction { Ok(copy) } else { Err(Bypass::Batch) }
            };
            let copies = (0..lens.len()).map(transfer).collect::<Result<Vec<_>, _>>()?;
            // The driver would refuse a bad copy before it made any.
            for copy in &copies[1..] {
                takeover::for_program(copy.admit_for_staging(false)?)?;
            }
            // SAFETY: passed on from the caller.
            copies.into_iter().try_for_each(|copy| unsafe { takeover::copy(copy, false) })
        })
    }
}

#[inline]
pub fn intercept(arguments: BatchCopy, driver: impl FnOnce() -> CUresult) -> CUresult {
    // SAFETY: only the hooks below call this, with the program's arguments.
    let Some(arrays) = (unsafe { arguments.arrays() }) else { return driver() };
    // SAFETY: the program keeps its stream alive while the hook runs, and we keep it no longer.
    let stream = unsafe { arguments.stream.handle() };
    // SAFETY: these are the program's arguments.
    let outcome = unsafe { Batch { arguments, stream }.take_over(arrays) };
    // SAFETY: the program passed null or a place for the index.
    if let (Ok(()), Some(index)) = (outcome, unsafe { arguments.failed_index.as_mut() }) {
        *index = usize::MAX;
    }
    takeover::finish(outcome, total_len(arrays.2), stream, driver)
}

fn total_len(lens: &[usize]) -> usize {
    lens.iter().fold(0, |total, &len| total.saturating_add(len))
}

busway_cuda::copy_functions!(batch, copy_hooks);
