//! Many small uploads from pageable memory, sent in three ways.

use std::ptr;

use busway::cuda::{
    Error, call,
    sys::{CUmemcpyAttributes, CUmemcpySrcAccessOrder},
};
use busway_data::{cases::*, measurement::Key};

use super::{
    error::{CaseResult, cannot_run},
    fixture::{CopyMethod, CopyOp, Fixture},
    memory::Span,
    runner::CaseRunner,
};

const PIECE: usize = 4096;
const PIECES: usize = 1024;
pub const TOTAL: usize = PIECE * PIECES;

pub fn run(
    fixture: &Fixture<'_>,
    runner: &CaseRunner<'_>,
    pageable: impl Fn() -> CaseResult<Span>,
) {
    // The pieces go in reverse order, so that the driver cannot merge adjacent ones.
    let offsets = || (0..PIECES).rev().map(|piece| piece * PIECE);
    let run = |case, send: &dyn Fn(Span, Span) -> CaseResult| {
        runner.run(Key::new(case, Some(fixture.index)), &[TOTAL], |len| {
            let (to, from) = (fixture.device(0).first(len)?, pageable()?.first(len)?);
            let seed = fixture.fill(from)?;
            let times = fixture.timer().blocking(|| Ok(()), || send(to, from))?;
            fixture.verify(to, seed).map(|()| times)
        });
    };
    let upload = |to, from| {
        fixture.enqueue(CopyOp { method: CopyMethod::CopyEngine, to, from }, fixture.stream())
    };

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
            (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr(), fixture.stream().as_raw());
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
            Err(Error::OldDriver(_)) => cannot_run("it needs a driver for CUDA 12.8"),
            result => Ok(result?),
        }
    });
    run(SMALL_PACKED, &|to, from| {
        let packed = fixture.pinned()?.first(TOTAL)?;
        for offset in offsets() {
            let [to, from] = [packed, from].map(|span| span.part(offset, PIECE).address as *mut u8);
            // SAFETY: both pieces are ours, and the last upload has ended.
            unsafe { ptr::copy_nonoverlapping(from, to, PIECE) };
        }
        upload(to, packed)
    });
}
