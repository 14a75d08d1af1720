//! `--counters`: measures each kernel's loads and stores with the GPU's performance counters.
//!
//! Every kernel runs once, as the program launched it. Nothing is replayed.

mod call_kinds;
mod device_profiler;
mod error;
mod metrics;
mod pending;
mod serializer;

use std::{
    cell::Cell,
    process,
    sync::{
        Mutex, MutexGuard, PoisonError, TryLockError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use busway_cuda::{RelaxedCapture, cupti::Api};
use busway_data::recording::Record;

use crate::{driver_call::DriverCall, log, stderr};
use call_kinds::CallKind;
use error::CounterError;
use serializer::{CallState, KERNEL_TIMEOUT, Serializer};

const POLL_INTERVAL: Duration = Duration::from_micros(50);
/// How long the end of a recording waits for the process to become idle, so that its last launches
/// can be decoded. It must be under the second that the command waits after a window.
const FINISH_TIMEOUT: Duration = Duration::from_millis(500);

type Guard = MutexGuard<'static, Option<Serializer>>;

/// This is `None` once counting has ended or failed.
static SERIALIZER: Mutex<Option<Serializer>> = Mutex::new(None);
static IS_ENABLED: AtomicBool = AtomicBool::new(false);
/// Asks whichever thread has the lock to end the counting.
static IS_ENDING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The correlation ID and the state of the call that this thread is in.
    static CALL_STATE: Cell<Option<(u32, CallState)>> = const { Cell::new(None) };
}

pub fn is_wanted(function: &str) -> bool {
    CallKind::of(function).is_some()
}

pub fn is_on() -> bool {
    IS_ENABLED.load(Relaxed)
}

/// Starts tracking the program's GPU work. This must happen before its first CUDA call.
pub fn start_tracking(api: &'static Api) {
    api.load_profiler();
    *lock() = Some(Serializer::new(api));
    IS_ENABLED.store(true, Relaxed);
    if api.cuptiRangeProfilerEnable.is_none() {
        run_or_stop(lock(), |_| Err::<(), _>(CounterError::OldCupti));
    }
}

pub fn start() {
    lock().iter_mut().for_each(|serializer| serializer.is_counting = true);
}

/// Logs the batches that are ready. If one of the program's threads holds the lock, that thread
/// does it.
pub fn flush() {
    match SERIALIZER.try_lock() {
        Ok(serializer) => {
            _ = run_or_stop(serializer, |serializer| serializer.collect_if_idle(false))
        }
        Err(TryLockError::Poisoned(serializer)) => stop(serializer.into_inner()),
        Err(TryLockError::WouldBlock) => {}
    }
}

pub fn finish() {
    IS_ENDING.store(true, Relaxed);
    let started = Instant::now();
    while is_on() && started.elapsed() < FINISH_TIMEOUT {
        flush();
        thread::sleep(POLL_INTERVAL);
    }
    IS_ENABLED.store(false, Relaxed);
}

pub fn on_call(call: &DriverCall<'_>) {
    let Some(kind) = is_on().then(|| CallKind::of(call.function)).flatten() else { return };
    // Another thread may be capturing a graph.
    let _relaxed = RelaxedCapture::enter();
    match (kind, call.is_entering()) {
        (CallKind::Launch | CallKind::StreamWait, true) => before_work(call, kind),
        (CallKind::Launch | CallKind::StreamWait, false) => after_work(call, kind),
        (CallKind::BeginCapture, true) => {
            run_or_stop(lock_between_launches(), |serializer| {
                serializer.collect_if_idle(true).inspect(|_| serializer.captures += 1)
            });
        }
        (CallKind::BeginCapture, false) if !call.has_succeeded() => end_capture(),
        (CallKind::EndCapture, false) if call_kinds::has_ended_capture(call) => end_capture(),
        (CallKind::DestroyContext, true) => {
            _ = run_or_stop(lock_between_launches(), Serializer::release)
        }
        (CallKind::Allocate { is_system, is_device }, false) if call.has_succeeded() => {
            if let Some(serializer) = lock().as_mut() {
                call_kinds::add_allocation(call, [is_system, is_device], &mut serializer.allocated);
            }
        }
        _ => {}
    }
}

fn before_work(call: &DriverCall<'_>, kind: CallKind) {
    // Captured work does not run now, and an invalid stream gets no work at all.
    let Some(stream) = call_kinds::stream(call).filter(|stream| stream.is_capturing() == Ok(false))
    else {
        return;
    };
    let (name, correlation) = (
        (kind == CallKind::Launch).then(|| call_kinds::kernel_name(call)),
        call.data.correlationId,
    );
    let state = run_or_stop(lock_between_launches(), |serializer| {
        serializer.before_call(stream, name, correlation)
    });
    CALL_STATE.set(state.map(|state| (correlation, state)));
}

fn after_work(call: &DriverCall<'_>, kind: CallKind) {
    if let Some((_, state)) = CALL_STATE.take().filter(|saved| saved.0 == call.data.correlationId) {
        let stream = call_kinds::stream(call).filter(|_| call.has_succeeded());
        let name = if kind == CallKind::Launch { call_kinds::kernel_name(call) } else { b"" };
        run_or_stop(lock(), |serializer| serializer.after_call(state, stream, name));
    }
}

fn end_capture() {
    lock()
        .iter_mut()
        .for_each(|serializer| serializer.captures = serializer.captures.saturating_sub(1));
}

fn lock() -> Guard {
    SERIALIZER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes the lock once no other thread is in a counted launch, or after a timeout.
fn lock_between_launches() -> Guard {
    let started = Instant::now();
    loop {
        let serializer = lock();
        if !serializer.as_ref().is_some_and(Serializer::is_launch_in_progress)
            || started.elapsed() > KERNEL_TIMEOUT
        {
            return serializer;
        }
        drop(serializer);
        thread::sleep(POLL_INTERVAL);
    }
}

/// Runs `action` on the serializer. An error stops the counters, and the rest of the recording
/// continues.
fn run_or_stop<T>(
    mut guard: Guard,
    action: impl FnOnce(&mut Serializer) -> Result<T, CounterError>,
) -> Option<T> {
    let serializer = guard.as_mut()?;
    let is_ending = IS_ENDING.load(Relaxed);
    serializer.is_counting &= !is_ending;
    match action(serializer).and_then(|result| Ok((result, is_ending && serializer.release()?))) {
        Ok((result, false)) => return Some(result),
        Ok((_, true)) => {}
        Err(error) => {
            let warning = format!("Process {} goes on without counters: {error}.", process::id());
            stderr::warn(&warning);
            log::with(|log| log.define(&Record::Warning(warning)));
        }
    }
    stop(guard);
    None
}

fn stop(mut guard: Guard) {
    guard.take().into_iter().for_each(Serializer::abandon);
    IS_ENABLED.store(false, Relaxed);
}
