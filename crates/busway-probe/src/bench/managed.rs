//! Managed memory, moved by faults and by prefetching.

use std::cell::Cell;

use busway::cuda::{call, sys::CUdevice_attribute};
use busway_data::{cases::*, measurement::Key};

use super::{
    error::{Outcome, cannot, ensure_right},
    log::Log,
    memory::{HostMemory, Span},
    rig::{Move, Mover, Rig},
    sampling::{self, Times, timed},
};

/// Faults are slow, and this is many times their granularity.
const SIZE: usize = 64 << 20;
const CPU: i32 = -1;

pub fn run(rig: &Rig<'_>, log: &Log<'_>) {
    let run = |case, measure: &dyn Fn(Span) -> Outcome<Times>| {
        log.run(Key::new(case, Some(rig.index)), &[rig.size.min(SIZE)], |len| {
            if rig
                .context
                .device()?
                .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)?
                == 0
            {
                return cannot("this platform does not migrate managed memory on demand");
            }
            // More than is free can hang a GPU.
            if 2 * len > rig.context.free_memory()? {
                return cannot("too little device memory is free");
            }
            let memory = HostMemory::managed(len)?;
            measure(memory.span)
        });
    };
    // Filling it on one side is also what moves it there.
    let seed = Cell::new(0);
    let fill_on_cpu = |span: Span| {
        seed.set(fastrand::u32(..));
        span.fill_on_cpu(seed.get());
        Ok(())
    };
    let fill_on_gpu = |span| rig.fill(span).map(|new| seed.set(new));
    let prefetch = |span: Span, to| {
        // SAFETY: the spans outlive the case, which waits for its stream.
        Ok(unsafe { call!(cuMemPrefetchAsync(span.address, span.len, to, rig.stream().as_raw())) }?)
    };

    run(UP_MANAGED_FAULT, &|span| {
        let copy = Move { mover: Mover::Kernel, to: rig.device(0).first(span.len)?, from: span };
        let times =
            rig.stopwatch().blocking(|| fill_on_cpu(span), || rig.enqueue(copy, rig.stream()))?;
        rig.verify(copy.to, seed.get()).map(|()| times)
    });
    run(DOWN_MANAGED_FAULT, &|span| {
        sampling::on_host(|| {
            fill_on_gpu(span)?;
            let time = timed(|| {
                (0..span.len).step_by(4096).for_each(|offset| {
                    // SAFETY: each offset is inside the span.
                    _ = unsafe { (span.address as *const u8).add(offset).read_volatile() }
                });
                Ok(())
            })?;
            ensure_right(span.holds_on_cpu(seed.get())).map(|()| time)
        })
    });
    run(UP_MANAGED_PREFETCH, &|span| {
        let gpu = rig.context.device()?.as_raw();
        let times = rig.stopwatch().blocking(|| fill_on_cpu(span), || prefetch(span, gpu))?;
        rig.verify(span, seed.get()).map(|()| times)
    });
    run(DOWN_MANAGED_PREFETCH, &|span| {
        let times = rig.stopwatch().blocking(|| fill_on_gpu(span), || prefetch(span, CPU))?;
        ensure_right(span.holds_on_cpu(seed.get())).map(|()| times)
    });
}
