//! Measures how much times vary, with and without pinning to cores, and with and without background
//! load.

use std::{
    hint,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

use busway::{
    cuda::{DeviceBuffer, kernels::Kernels},
    host::{self, Cpus, NumaNode},
};
use busway_data::{
    Nanos,
    experiments::{Jitter, Trials},
};

use super::{
    gpu_context::GpuContext,
    matrices::{Matrices, Operation},
};
use crate::bench::{
    error::{CaseResult, cannot_run, ensure_correct},
    memory::HostMemory,
};

const WORKS: [&str; 3] = ["transfer", "gpu", "cpu"];
const ROUNDS: usize = 24;
const SAMPLES: usize = 10;
const BYTES: usize = 8 << 20;
const MAX_PINNED: usize = 4;

pub fn run(gpu_context: &GpuContext<'_>) -> CaseResult<Jitter> {
    let allowed = Cpus::at_start();
    let Some(own) =
        cores_to_pin(allowed, NumaNode::near(gpu_context.context.device()?).map(|node| node.cpus))
    else {
        return cannot_run("pinning needs two cores or more");
    };
    let rest: Cpus = allowed.iter().filter(|&cpu| own.iter().all(|own| own != cpu)).collect();

    let (kernels, source, seed) =
        (Kernels::load(gpu_context.context)?, HostMemory::pageable(BYTES)?, fastrand::u32(..));
    source.span.fill_on_cpu(seed);
    let (on_gpu, mut differs) = (
        DeviceBuffer::new(gpu_context.context, BYTES)?,
        DeviceBuffer::new(gpu_context.context, 8)?,
    );
    differs.write(&[0; 8])?;
    let (matrices, mut result) =
        (Matrices::new(Operation::Product, 256), vec![f32::NAN; 256 * 256]);
    // SAFETY: each range holds `BYTES`.
    let mut work = |kind: usize| unsafe {
        match WORKS[kind] {
            "transfer" => gpu_context.copy(on_gpu.ptr(), source.span.address, BYTES, 0),
            "gpu" => (0..4).try_for_each(|_| {
                Ok(kernels.check(
                    on_gpu.ptr(),
                    BYTES,
                    seed,
                    differs.ptr(),
                    gpu_context.streams[0],
                )?)
            }),
            _ => {
                matrices.on_cpu(&mut result, 1);
                Ok(())
            }
        }
    };

    let empty = |has_neighbour, work: &str| Trials {
        work: work.to_owned(),
        has_neighbour,
        free: Vec::new(),
        pinned: Vec::new(),
    };
    let mut trials =
        [false, true].map(|has_neighbour| WORKS.map(|work| empty(has_neighbour, work)));
    let mut conditions = [(false, false), (false, true), (true, false), (true, true)];
    let mut round = |round| {
        (gpu_context.progress)(round, ROUNDS, "jitter");
        // The order is shuffled each time, so that drift favours no condition.
        fastrand::shuffle(&mut conditions);
        conditions.into_iter().try_for_each(|(has_neighbour, is_pinned)| {
            let (ours, theirs) = if is_pinned { (own, rest) } else { (allowed, allowed) };
            let neighbours =
                if has_neighbour { allowed.count().min(host::fair_share()) } else { 0 };
            ours.confine_this_thread();
            under_load(neighbours, theirs, || {
                trials[usize::from(has_neighbour)].iter_mut().enumerate().try_for_each(
                    |(kind, trials)| {
                        let samples =
                            (0..=SAMPLES).map(|_| gpu_context.time(|| work(kind)).map(Nanos::from));
                        let after_warm_up = samples.collect::<CaseResult<Vec<_>>>()?.split_off(1);
                        if is_pinned { &mut trials.pinned } else { &mut trials.free }
                            .push(after_warm_up);
                        Ok(())
                    },
                )
            })
        })
    };
    let measured: CaseResult = (0..ROUNDS).try_for_each(&mut round);
    allowed.confine_this_thread();
    measured?;
    let mut flag = [1; 8];
    differs.read(&mut flag)?;
    ensure_correct(flag == [0; 8] && matrices.is_result(&result))?;
    Ok(Jitter {
        allowed_cpus: allowed.to_string(),
        pinned_cpus: own.to_string(),
        trials: trials.into_iter().flatten().collect(),
    })
}

/// Picks the last few cores near the GPU, since interrupts favour the first. At least half of the
/// cores stay free.
fn cores_to_pin(allowed: Cpus, near: Option<Cpus>) -> Option<Cpus> {
    let near = near
        .map(|near| near.intersection(&allowed))
        .filter(|near| near.count() > 0)
        .unwrap_or(allowed);
    let count = (allowed.count() / 2).min(MAX_PINNED).min(near.count());
    (count > 0).then(|| near.iter().skip(near.count() - count).collect())
}

/// Runs `work` while other threads, on the given cores, stream through memory.
fn under_load<T>(threads: usize, cores: Cpus, work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (is_over, started) = (AtomicBool::new(false), AtomicUsize::new(0));
    let churn = || {
        cores.confine_this_thread();
        let mut memory = vec![1u8; BYTES];
        started.fetch_add(1, Relaxed);
        while !is_over.load(Relaxed) {
            hint::black_box(&mut memory).copy_within(..BYTES / 2, BYTES / 2);
        }
    };
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        (0..threads).for_each(|_| drop(scope.spawn(churn)));
        while started.load(Relaxed) < threads {
            thread::yield_now();
        }
        work()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cores_are_near_the_gpu_and_within_the_cpuset() {
        let cpus = |list| Cpus::parse(list).unwrap();
        let pin = |allowed, near: Option<_>| {
            cores_to_pin(cpus(allowed), near.map(cpus)).map(|own| own.to_string())
        };
        assert_eq!(pin("0-63", Some("0-15,32-47")).unwrap(), "44-47");
        assert_eq!(pin("2,4,6-9", None).unwrap(), "7-9");
        assert_eq!(pin("1,3,5,7", Some("8-15")).unwrap(), "5,7");
        assert_eq!(pin("3", None), None);
    }
}
