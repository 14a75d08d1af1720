//! Samples the stacks of the threads that use CUDA, so that the GPU's idle time can be explained.

mod blocked;
mod native;
mod python;
mod running;
mod threads;
mod unwinder;

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use busway_data::recording::{Id, Location, Record};
use busway_host::hook_guard;

use blocked::ProcFiles;
use native::NativeSampler;
use python::PythonSampler;
use threads::Thread;
pub use threads::{note_first_thread, note_this_thread};

use crate::{
    clock::{now, thread_cpu_time},
    log::{self, Log},
};

/// The mean nanoseconds between samples. Each native one interrupts its thread.
const PYTHON_PERIOD: i64 = 2_000_000;
const NATIVE_PERIOD: i64 = 4_000_000;
const MAX_PERIOD: i64 = 100_000_000;
/// The sampler uses at most `1 / CPU_SHARE` of a core, averaged over about this many rounds.
const CPU_SHARE: i64 = 50;
const AVERAGED_ROUNDS: i64 = 64;
/// While no stack changes, the period grows to this fraction of the time since one did.
const QUIET_RATIO: i64 = 256;

/// Sampling ends when this is dropped.
pub struct Sampling(#[expect(dead_code, reason = "its drop wakes the thread")] mpsc::Sender<()>);

/// The new thread inherits the caller's signal mask.
pub fn start() -> Sampling {
    let (handle, stop) = mpsc::channel();
    let run = move || hook_guard(|| run(&stop));
    let _ = thread::Builder::new().name("busway-sample".to_owned()).spawn(run);
    Sampling(handle)
}

enum Sampler {
    Python(Box<PythonSampler>),
    Native(Box<NativeSampler>),
}

fn run(stop: &mpsc::Receiver<()>) {
    let mut files = ProcFiles::new();
    let (mut sampler, period) = match crate::python::get() {
        Some(python) => (Sampler::Python(PythonSampler::new(python).into()), PYTHON_PERIOD),
        None if files.is_some() => (Sampler::Native(Box::default()), NATIVE_PERIOD),
        // The program could close a perf event's descriptor, and use its number again.
        None => return,
    };
    let (mut random, mut latest) = (fastrand::Rng::with_seed(now() as u64), [None; threads::MAX]);
    let (mut changed_at, mut cpu_time, mut round_cost) = (now(), thread_cpu_time(), 0);
    loop {
        for thread in threads::all() {
            let state = files.as_mut().and_then(|files| files.state(thread));
            if state.is_none() && threads::forget_if_ended(thread) {
                continue;
            }
            let frame = match &mut sampler {
                Sampler::Python(sampler) => sampler.sample(thread, state),
                Sampler::Native(sampler) => sampler.sample(thread, state),
            };
            if frame.is_some() && std::mem::replace(&mut latest[thread.slot], frame) != frame {
                changed_at = now();
            }
        }
        let before = std::mem::replace(&mut cpu_time, thread_cpu_time());
        round_cost += (cpu_time - before - round_cost) / AVERAGED_ROUNDS;
        let period = period.max(round_cost * CPU_SHARE).max((now() - changed_at) / QUIET_RATIO);
        // A fixed period could keep in step with the program's loop.
        let period = period.min(MAX_PERIOD) as u64;
        let pause = Duration::from_nanos(random.u64(period / 2..period * 3 / 2));
        if stop.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
            return;
        }
    }
}

/// Records a thread's stack, which `locations` gives from the outermost frame. Returns the
/// innermost frame's ID.
fn record(
    thread: Thread,
    time: i64,
    locations: impl FnOnce(&mut Log) -> Vec<Location>,
) -> Option<Id> {
    log::with_state(|log| {
        let locations = locations(log).into_iter();
        let frame = locations.fold(None, |caller, location| Some(log.frame(caller, location)));
        log.push(time, &Record::Sample { thread: thread.id, frame });
        frame
    })?
}
