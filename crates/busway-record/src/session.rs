//! Runs one process's recording: its time windows, its periodic flushes and its end.

use std::{
    process,
    sync::{Condvar, Mutex, Once, PoisonError},
    thread,
    time::Duration,
};

use busway_cuda::RelaxedCapture;
use busway_data::recording::Record;
use busway_host::{BlockedSignals, fork, hook_guard};

use crate::{
    activities,
    clock::now,
    find_cupti, log, maps, preload, python, sampling,
    settings::Settings,
    sites, stderr,
    tracing::Tracing,
    window::{self, Window},
};

const FLUSH_PERIOD: Duration = Duration::from_millis(250);
/// After a window that repeats, the work that is still queued has this long to finish.
const DRAIN_TIME: Duration = Duration::from_millis(250);
/// A program that exits waits no longer than this for the last flush.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Running,
    /// One of the program's threads is waiting for a flush.
    Flushing,
    /// The program has asked for the recording to end, and keeps running.
    Stopping,
    Exiting,
}

impl Phase {
    const ACTIVE: [Self; 4] = [Self::Running, Self::Flushing, Self::Stopping, Self::Exiting];
}

static PHASE: Mutex<Phase> = Mutex::new(Phase::Idle);
static PHASE_CHANGED: Condvar = Condvar::new();

/// Waits up to `time` for the phase to change from `phase`, and returns the current phase.
fn wait_while(phase: Phase, time: Duration) -> Phase {
    let current = PHASE.lock().unwrap_or_else(PoisonError::into_inner);
    let waited = PHASE_CHANGED.wait_timeout_while(current, time, |current| *current == phase);
    *waited.unwrap_or_else(PoisonError::into_inner).0
}

/// Moves to `next` if the phase is one of `from`, and returns whether it did.
fn transition(from: &[Phase], next: Phase) -> bool {
    let mut current = PHASE.lock().unwrap_or_else(PoisonError::into_inner);
    let is_allowed = from.contains(&current);
    *current = if is_allowed { next } else { *current };
    PHASE_CHANGED.notify_all();
    is_allowed
}

fn time_until(time: i64) -> Duration {
    Duration::from_nanos(time.saturating_sub(now()).max(0) as u64)
}

/// Starts the recording that `busway record` asked for, unless its window has already ended.
pub fn start_injected(settings: Settings) {
    if !fork::is_child()
        && settings.next_window().is_some()
        && let Err(reason) = start(settings)
    {
        warn_not_recording(&reason);
    }
}

/// Starts recording this process, which must have initialised CUDA. An error holds the reason.
pub fn start(settings: Settings) -> Result<(), String> {
    fork::watch();
    if fork::is_child() {
        return Err("it was forked during or after a recording. Spawn it instead".to_owned());
    }
    if !transition(&[Phase::Idle], Phase::Running) {
        return Err("it is being recorded already".to_owned());
    }
    // The recorder's thread and CUPTI's threads inherit this signal mask.
    let _blocked = BlockedSignals::on_this_thread();
    Session::launch(settings).inspect_err(|_| _ = transition(&Phase::ACTIVE, Phase::Idle))
}

/// Ends the recording. It includes only the work that the GPUs have finished.
pub fn stop() {
    request_phase(Phase::Stopping);
}

fn warn_not_recording(reason: &str) {
    stderr::warn(&format!("process {} runs unrecorded: {reason}.", process::id()));
}

/// Asks the recorder's thread to flush or stop, and waits for it with a timeout. The caller does
/// none of the work itself, so that an `exit` from anywhere cannot deadlock on the recorder's
/// locks.
fn request_phase(phase: Phase) {
    hook_guard(|| {
        if !fork::is_child()
            && !log::abandon_if_interrupted()
            && transition(&[Phase::Running, Phase::Flushing], phase)
        {
            wait_while(phase, FINAL_FLUSH_TIMEOUT);
        }
    });
}

extern "C" fn at_exit() {
    request_phase(Phase::Exiting);
}

/// After Ctrl-C, Python finalises and then kills itself with SIGINT, which skips `at_exit`.
extern "C" fn at_python_exit() {
    request_phase(Phase::Flushing);
}

struct Session {
    settings: Settings,
    process: Record,
    tracing: Tracing,
}

impl Session {
    fn launch(settings: Settings) -> Result<(), String> {
        let loaded = maps::executable();
        let process = window::process_record(&loaded);
        let first =
            Window::new(settings.next_window().unwrap_or(settings.clone()), process.clone());
        // A later window may have a file where this one has none.
        let mut window = if settings.every == 0 { Some(first?) } else { first.ok() };
        preload::find_symbols();
        if let Some((window, warning)) = window.as_mut().zip(python::find(at_python_exit)) {
            window.warn(warning);
        }
        python::get().into_iter().for_each(sites::note_first_thread);
        sampling::note_first_thread();

        let tracing = find_cupti::load(&loaded)
            .and_then(|cupti| Tracing::start(cupti, settings.extras))
            .inspect_err(|reason| window.iter_mut().for_each(|window| window.fail(reason)))?;
        match window.as_mut().filter(|window| now() >= window.settings.from) {
            Some(window) => window.open(),
            None => tracing.pause(),
        }
        let session = Self { settings, process, tracing };
        static AT_EXIT: Once = Once::new();
        // SAFETY: this library is never unloaded.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        let run = move || {
            hook_guard(|| session.run(window));
            transition(&Phase::ACTIVE, Phase::Idle);
        };
        let thread = thread::Builder::new().name("busway-record".to_owned()).spawn(run);
        thread.map(drop).map_err(|error| format!("cannot start a thread: {error}"))
    }

    fn run(mut self, mut first: Option<Window>) {
        while let Some(mut window) = first.take().or_else(|| self.next_window()) {
            if !log::is_open() {
                if wait_while(Phase::Running, time_until(window.settings.from)) != Phase::Running {
                    return window.write_end();
                }
                window.open();
                window.mark(&Record::Resumed);
                if let Err(error) = self.tracing.resume() {
                    self.tracing.finish(true);
                    log::close();
                    window.fail(&error.to_string());
                    return warn_not_recording(&error.to_string());
                }
            }
            let phase = self.flush_until_the_end_of(&mut window);
            if phase == Phase::Running {
                window.mark(&Record::Paused);
            }
            // Another thread may be capturing a graph.
            let _relaxed = RelaxedCapture::enter();
            if phase != Phase::Running || self.settings.every == 0 {
                self.tracing.finish(phase != Phase::Exiting);
                return window.close();
            }
            self.tracing.pause();
            wait_while(Phase::Running, DRAIN_TIME.min(self.time_until_next_window() / 2));
            self.tracing.flush_all();
            window.close();
        }
    }

    /// Returns the phase at the end.
    fn flush_until_the_end_of(&mut self, window: &mut Window) -> Phase {
        let (mut phase, until) = (Phase::Running, window.settings.until);
        while phase == Phase::Running && now() < until {
            phase = wait_while(Phase::Running, FLUSH_PERIOD.min(time_until(until)));
            let _relaxed = RelaxedCapture::enter();
            self.tracing.flush();
            activities::reset_buffer_size();
            window.write();
            if phase == Phase::Flushing {
                transition(&[phase], Phase::Running);
                phase = Phase::Running;
            }
        }
        phase
    }

    fn time_until_next_window(&self) -> Duration {
        time_until(self.settings.next_window().map_or(0, |window| window.from))
    }

    /// A window has no file if the command is behind or was killed, and is then left out. Returns
    /// `None` if the program ends first.
    fn next_window(&self) -> Option<Window> {
        loop {
            let settings = self.settings.next_window()?;
            let until = settings.until;
            if let Ok(window) = Window::new(settings, self.process.clone()) {
                return Some(window);
            }
            (wait_while(Phase::Running, time_until(until)) == Phase::Running).then_some(())?;
        }
    }
}
