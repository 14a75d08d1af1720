//! The time that a kernel waits for one read, found by following a chain of addresses.

use super::{
    error::{CaseResult, ensure_correct},
    fixture::{CopyMethod, CopyOp, Fixture},
    memory::{Access, Span},
    sampling::Times,
};

/// Bytes in each read.
pub const READ: usize = 8;
/// Each multiprocessor walks its own part, so that none finds lines that another has fetched.
const CHAIN: usize = PLACES as usize * STEPS * STRIDE;
/// The chain has one pointer on each cache line.
const STRIDE: usize = 128;
const STEPS: usize = 2048;
/// How many multiprocessors each sample uses, spread over the chip.
const PLACES: u32 = 12;

/// `reader` follows a chain in `memory`, which `owner` can write.
pub fn measure(reader: &Fixture<'_>, owner: &Fixture<'_>, memory: Span) -> CaseResult<Times> {
    let memory = memory.first(CHAIN)?;
    let mut chain: Vec<_> = (0..CHAIN)
        .step_by(READ)
        .map(|offset| memory.address + ((offset + STRIDE) % CHAIN) as u64)
        .collect();
    {
        let _current = owner.context.enter()?;
        let from =
            Span { address: chain.as_mut_ptr() as u64, len: CHAIN, access: Access::Pageable };
        owner
            .enqueue(CopyOp { method: CopyMethod::CopyEngine, to: memory, from }, owner.stream())?;
        owner.stream().synchronize()?;
    }

    let _current = reader.context.enter()?;
    let walk = |end| {
        (0..PLACES).try_for_each(|place| {
            let multiprocessor = place * reader.kernels.multiprocessors() / PLACES;
            let start = memory.address + (place as usize * STEPS * STRIDE) as u64;
            // SAFETY: every address in the chain is inside `memory`.
            Ok(unsafe { reader.kernels.chase(start, STEPS, multiprocessor, end, reader.stream()) }?)
        })
    };
    let (times, end) = reader.with_kernel_result(|end| reader.timer().queued(|| walk(end)))?;
    ensure_correct(end == memory.address)?;
    Ok(times.each_of(STEPS * PLACES as usize))
}
