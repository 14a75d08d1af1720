//! Managed memory, moved by faults and by prefetching.

use std::cell::Cell;

use busway::cuda::{call, sys::CUdevice_attribute};
use busway_data::{cases::*, measurement::Key};

use super::{
    error::{CaseResult, cannot_run, ensure_correct},
    fixture::{CopyMethod, CopyOp, Fixture},
    memory::{HostMemory, Span},
    runner::CaseRunner,
    sampling::{self, Times, timed},
};

/// Page faults are slow, so the size is small. It is still many times their granularity.
const SIZE: usize = 64 << 20;
const CPU: i32 = -1;

pub fn run(fixture: &Fixture<'_>, runner: &CaseRunner<'_>) {
    let run = |case, measure: &dyn Fn(Span) -> CaseResult<Times>| {
        runner.run(Key::new(case, Some(fixture.index)), &[fixture.size.min(SIZE)], |len| {
            if fixture
                .context
                .device()?
                .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)?
                == 0
            {
                return cannot_run("this platform does not migrate managed memory on demand");
            }
            // Oversubscribing device memory can hang a GPU.
            if 2 * len > fixture.context.free_memory()? {
                return cannot_run("too little device memory is free");
            }
            let memory = HostMemory::managed(len)?;
            measure(memory.span)
        });
    };
    // Filling managed memory on the CPU or the GPU also migrates it there.
    let seed = Cell::new(0);
    let fill_on_cpu = |span: Span| {
        seed.set(fastrand::u32(..));
        span.fill_on_cpu(seed.get());
        Ok(())
    };
    let fill_on_gpu = |span| fixture.fill(span).map(|new| seed.set(new));
    let prefetch = |span: Span, to| {
        // SAFETY: the spans outlive the case, which waits for its stream.
        Ok(unsafe {
            call!(cuMemPrefetchAsync(span.address, span.len, to, fixture.stream().as_raw()))
        }?)
    };

    run(UP_MANAGED_FAULT, &|span| {
        let copy = CopyOp {
            method: CopyMethod::Kernel,
            to: fixture.device(0).first(span.len)?,
            from: span,
        };
        let times = fixture
            .timer()
            .blocking(|| fill_on_cpu(span), || fixture.enqueue(copy, fixture.stream()))?;
        fixture.verify(copy.to, seed.get()).map(|()| times)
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
            ensure_correct(span.verify_on_cpu(seed.get())).map(|()| time)
        })
    });
    run(UP_MANAGED_PREFETCH, &|span| {
        let gpu = fixture.context.device()?.as_raw();
        let times = fixture.timer().blocking(|| fill_on_cpu(span), || prefetch(span, gpu))?;
        fixture.verify(span, seed.get()).map(|()| times)
    });
    run(DOWN_MANAGED_PREFETCH, &|span| {
        let times = fixture.timer().blocking(|| fill_on_gpu(span), || prefetch(span, CPU))?;
        ensure_correct(span.verify_on_cpu(seed.get())).map(|()| times)
    });
}
