//! Many small uploads from pageable memory, sent in three ways.

use std::ptr;

use busway::cuda::{
    Error, call,
    sys::{CUmemcpyAttributes, CUmemcpySrcAccessOrder},
};
use busway_data::{cases::*, measurement::Key};

use super::{
    error::{Outcome, cannot},
    log::Log,
    memory::Span,
    rig::{Move, Mover, Rig},
};

const PIECE: usize = 4096;
const PIECES: usize = 1024;
pub const TOTAL: usize = PIECE * PIECES;

pub fn run(rig: &Rig<'_>, log: &Log<'_>, pageable: impl Fn() -> Outcome<Span>) {
    // Backwards, so that the driver cannot join neighbours.
    let offsets = || (0..PIECES).rev().map(|piece| piece * PIECE);
    let run = |case, send: &dyn Fn(Span, Span) -> Outcome| {
        log.run(Key::new(case, Some(rig.index)), &[TOTAL], |len| {
            let (to, from) = (rig.device(0).first(len)?, pageable()?.first(len)?);
            let seed = rig.fill(from)?;
            let times = rig.stopwatch().blocking(|| Ok(()), || send(to, from))?;
            rig.verify(to, seed).map(|()| times)
        });
    };
    let upload = |to, from| rig.enqueue(Move { mover: Mover::CopyEngine, to, from }, rig.stream());

    run(SMALL_LOOP, &|to, from| {
        offsets().try_for_each(|offset| upload(to.part(offset, PIECE), from.part(offset, PIECE)))
    });
    run(SMALL_BATCH, &|to, from| {
        let [mut to, mut from] = [to, from]
            .map(|span| offsets().map(|offset| span.address + offset as u64).collect::<Vec<_>>());
        let mut lens = [PIECE; PIECES];
        let order = CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_ANY;
        let mut attributes = CUmemcpyAttributes { srcAccessOrder: order, ..Default::default() };
        let (to, from, lens, stream) =
            (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr(), rig.stream().as_raw());
        // SAFETY: each array has `PIECES` items. Drivers since 12.8 export this form.
        match unsafe {
            call!(cuMemcpyBatchAsync(
                to,
                from,
                lens,
                PIECES,
                &mut attributes,
                &mut 0,
                1,
                &mut 0,
                stream
            ))
        } {
            Err(Error::OldDriver(_)) => cannot("it needs a driver for CUDA 12.8"),
            result => Ok(result?),
        }
    });
    run(SMALL_PACKED, &|to, from| {
        let packed = rig.pinned()?.first(TOTAL)?;
        for offset in offsets() {
            let [to, from] = [packed, from].map(|span| span.part(offset, PIECE).address as *mut u8);
            // SAFETY: both pieces are ours, and the last upload has ended.
            unsafe { ptr::copy_nonoverlapping(from, to, PIECE) };
        }
        upload(to, packed)
    });
}
