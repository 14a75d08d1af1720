//! Runs one process's recording: its time window, its periodic flushes and its end.

use std::{
    env, process,
    sync::{Condvar, Mutex, Once, PoisonError},
    thread,
    time::Duration,
};

use busway_cuda::{Device, RelaxedCapture};
use busway_data::{
    recording::{Chunk, Record},
    trace::Framework,
};
use busway_host::{BlockedSignals, fork, hook_guard};

use crate::{
    activities,
    clock::now,
    contents, counters, find_cupti,
    log::{self, Log},
    maps::{self, Mapping},
    preload,
    settings::{Extras, Settings},
    sites, stderr,
    tracing::Tracing,
    writer::Writer,
};

const FLUSH_PERIOD: Duration = Duration::from_millis(250);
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
        && now() < settings.until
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
    writer: Writer,
    described_gpus: Vec<u32>,
}

impl Session {
    fn launch(settings: Settings) -> Result<(), String> {
        let loaded = maps::executable();
        let rank = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"]
            .iter()
            .find_map(|name| env::var(name).ok()?.parse().ok());
        let first = Record::Process { pid: process::id(), rank, framework: framework(&loaded) };
        let mut writer = Writer::new(&settings, first)
            .map_err(|error| format!("cannot write to {:?}: {error}", settings.file))?;
        let cupti =
            find_cupti::load(&loaded).inspect_err(|reason| record_failure(&mut writer, reason))?;
        preload::find_symbols();
        if let Some(warning) = sites::find_python(at_python_exit) {
            writer.write(&[Chunk::of([Record::Warning(warning)])], 0);
        }

        let tracing = Tracing::start(cupti, settings.extras);
        let tracing = tracing.inspect_err(|reason| record_failure(&mut writer, reason))?;
        if now() >= settings.from {
            start_window(settings.extras);
        } else {
            tracing.pause();
        }
        let session = Self { writer, described_gpus: Vec::new() };
        static AT_EXIT: Once = Once::new();
        // SAFETY: this library is never unloaded.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        let run = move || {
            hook_guard(|| session.run(tracing, &settings));
            transition(&Phase::ACTIVE, Phase::Idle);
        };
        let thread = thread::Builder::new().name("busway-record".to_owned()).spawn(run);
        thread.map(drop).map_err(|error| format!("cannot start a thread: {error}"))
    }

    fn run(mut self, mut tracing: Tracing, settings: &Settings) {
        let mut phase = Phase::Running;
        if !log::is_open() {
            phase = wait_while(Phase::Running, time_until(settings.from));
            if phase != Phase::Running {
                self.writer.write(&[Chunk::of([Record::End])], 0);
                return;
            }
            start_window(settings.extras);
            if let Err(error) = tracing.resume() {
                tracing.finish(true);
                log::close();
                record_failure(&mut self.writer, &error.to_string());
                return warn_not_recording(&error.to_string());
            }
        }
        while ![Phase::Stopping, Phase::Exiting].contains(&phase) && now() < settings.until {
            phase = wait_while(Phase::Running, FLUSH_PERIOD.min(time_until(settings.until)));
            // Another thread may be capturing a graph.
            let _relaxed = RelaxedCapture::enter();
            tracing.flush();
            activities::reset_buffer_size();
            self.write();
            if phase == Phase::Flushing {
                transition(&[phase], Phase::Running);
            }
        }
        let _relaxed = RelaxedCapture::enter();
        tracing.finish(phase != Phase::Exiting);
        self.write();
        if log::close() {
            self.writer.write(&[Chunk::of([Record::End])], 0);
        }
    }

    fn write(&mut self) {
        let ((mut chunks, dropped), mut devices) =
            log::with_state(|log| (log.take(), log.devices.clone())).unwrap_or_default();
        devices.retain(|device| !self.described_gpus.contains(device));
        let describe = |&device: &u32| {
            let gpu = Device::get(device as usize).ok()?;
            Some(Record::Gpu { device, name: gpu.name().ok()?, address: gpu.pci_address().ok()? })
        };
        if !devices.is_empty() {
            chunks.insert(0, Chunk::of(devices.iter().filter_map(describe)));
        }
        if self.writer.write(&chunks, dropped + log::take_missed()) {
            self.described_gpus.extend(devices);
        } else {
            log::with_state(Log::clear_caches);
        }
    }
}

fn start_window(extras: Extras) {
    log::open();
    contents::set_enabled(extras.contents);
    counters::start();
}

fn record_failure(writer: &mut Writer, reason: &str) {
    let warning = Record::Warning(format!("Nothing was recorded: {reason}."));
    writer.write(&[Chunk::of([warning, Record::End])], 0);
}

fn framework(loaded: &[Mapping]) -> Option<Framework> {
    let markers = [
        ("/libtorch", Framework::PyTorch),
        ("/jaxlib/", Framework::Jax),
        ("/cupy", Framework::CuPy),
    ];
    let is_loaded = |marker: &str| loaded.iter().any(|file| file.path.contains(marker));
    markers.into_iter().find(|marker| is_loaded(marker.0)).map(|marker| marker.1)
}
