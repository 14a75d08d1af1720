//! `--counters`: what each kernel loads and stores, from the GPU's own counters.
//!
//! Every kernel runs once, as the program launched it. Nothing is replayed.

mod failure;
mod meter;
mod pending;
mod plan;
mod steps;
mod turns;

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
use failure::Failure;
use steps::Step;
use turns::{PATIENCE, Ticket, Turns};

const POLL: Duration = Duration::from_micros(50);
/// For the process to be quiet once more, so that its last launches can be read. The command reports a
/// second after a window ends.
const LAST_WAIT: Duration = Duration::from_millis(500);

type Guard = MutexGuard<'static, Option<Turns>>;

/// `None` once counting has ended or failed.
static TURNS: Mutex<Option<Turns>> = Mutex::new(None);
static IS_ON: AtomicBool = AtomicBool::new(false);
/// Asks whichever thread has the lock to end the counting.
static IS_ENDING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// For the call that this thread is in, which is known by its correlation.
    static TICKET: Cell<Option<(u32, Ticket)>> = const { Cell::new(None) };
}

pub fn is_wanted(function: &str) -> bool {
    Step::of(function).is_some()
}

pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// Keeps track of the program's work, which must be done from its first call on.
pub fn watch(api: &'static Api) {
    api.load_profiler();
    *lock() = Some(Turns::new(api));
    IS_ON.store(true, Relaxed);
    if api.cuptiRangeProfilerEnable.is_none() {
        act(lock(), |_| Err::<(), _>(Failure::OldCupti));
    }
}

pub fn start() {
    lock().iter_mut().for_each(|turns| turns.is_counting = true);
}

/// Writes what is due. A thread of the program's that has the lock does so itself.
pub fn flush() {
    match TURNS.try_lock() {
        Ok(turns) => _ = act(turns, |turns| turns.settle(false)),
        Err(TryLockError::Poisoned(turns)) => stop(turns.into_inner()),
        Err(TryLockError::WouldBlock) => {}
    }
}

pub fn finish() {
    IS_ENDING.store(true, Relaxed);
    let started = Instant::now();
    while is_on() && started.elapsed() < LAST_WAIT {
        flush();
        thread::sleep(POLL);
    }
    IS_ON.store(false, Relaxed);
}

pub fn on_call(call: &DriverCall<'_>) {
    let Some(step) = is_on().then(|| Step::of(call.function)).flatten() else { return };
    // Another thread may be capturing a graph.
    let _relaxed = RelaxedCapture::enter();
    match (step, call.is_entering()) {
        (Step::Launch | Step::Wait, true) => before_work(call, step),
        (Step::Launch | Step::Wait, false) => after_work(call, step),
        (Step::BeginCapture, true) => {
            act(in_turn(), |turns| turns.settle(true).inspect(|_| turns.captures += 1));
        }
        (Step::BeginCapture, false) if !call.has_succeeded() => end_capture(),
        (Step::EndCapture, false) if steps::has_ended_capture(call) => end_capture(),
        (Step::EndContext, true) => _ = act(in_turn(), Turns::release),
        (Step::Allocate { is_system, is_device }, false) if call.has_succeeded() => {
            if let Some(turns) = lock().as_mut() {
                steps::add_allocation(call, [is_system, is_device], &mut turns.allocated);
            }
        }
        _ => {}
    }
}

fn before_work(call: &DriverCall<'_>, step: Step) {
    // Captured work does not run now, and a stream that the driver will refuse gets none.
    let Some(stream) = steps::stream(call).filter(|stream| stream.is_capturing() == Ok(false))
    else {
        return;
    };
    let (name, correlation) =
        ((step == Step::Launch).then(|| steps::launched(call)), call.data.correlationId);
    let ticket = act(in_turn(), |turns| turns.enter(stream, name, correlation));
    TICKET.set(ticket.map(|ticket| (correlation, ticket)));
}

fn after_work(call: &DriverCall<'_>, step: Step) {
    if let Some((_, ticket)) = TICKET.take().filter(|held| held.0 == call.data.correlationId) {
        let stream = steps::stream(call).filter(|_| call.has_succeeded());
        let name = if step == Step::Launch { steps::launched(call) } else { b"" };
        act(lock(), |turns| turns.leave(ticket, stream, name));
    }
}

fn end_capture() {
    lock().iter_mut().for_each(|turns| turns.captures = turns.captures.saturating_sub(1));
}

fn lock() -> Guard {
    TURNS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The lock, once no other thread is making a counted launch, or that has taken too long.
fn in_turn() -> Guard {
    let started = Instant::now();
    loop {
        let turns = lock();
        if !turns.as_ref().is_some_and(Turns::is_taken) || started.elapsed() > PATIENCE {
            return turns;
        }
        drop(turns);
        thread::sleep(POLL);
    }
}

/// Any failure ends the counting, and the rest of the recording goes on.
fn act<T>(mut guard: Guard, action: impl FnOnce(&mut Turns) -> Result<T, Failure>) -> Option<T> {
    let turns = guard.as_mut()?;
    let is_ending = IS_ENDING.load(Relaxed);
    turns.is_counting &= !is_ending;
    match action(turns).and_then(|result| Ok((result, is_ending && turns.release()?))) {
        Ok((result, false)) => return Some(result),
        Ok((_, true)) => {}
        Err(failure) => {
            let warning = format!("Process {} goes on without counters: {failure}.", process::id());
            stderr::warn(&warning);
            log::with(|log| log.define(&Record::Warning(warning)));
        }
    }
    stop(guard);
    None
}

fn stop(mut guard: Guard) {
    guard.take().into_iter().for_each(Turns::abandon);
    IS_ON.store(false, Relaxed);
}
