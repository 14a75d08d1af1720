//! The life of one process's recording: its window, its flushes and its end.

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
    contents, counters,
    file::Part,
    find_cupti,
    log::{self, Log},
    maps::{self, Mapping},
    preload,
    settings::{Extras, Settings},
    sites, stderr,
    tracing::Tracing,
};

const FLUSH_PERIOD: Duration = Duration::from_millis(250);
/// A program that exits waits no longer than this for the last flush.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Running,
    /// A thread of the program's waits for a flush.
    Flushing,
    /// The program has asked for the recording to end, and goes on.
    Stopping,
    Exiting,
}

impl Phase {
    const ACTIVE: [Self; 4] = [Self::Running, Self::Flushing, Self::Stopping, Self::Exiting];
}

static PHASE: Mutex<Phase> = Mutex::new(Phase::Idle);
static PHASE_CHANGED: Condvar = Condvar::new();

/// Waits up to `time` while the phase is `phase`, and gives the phase then.
fn wait_in(phase: Phase, time: Duration) -> Phase {
    let current = PHASE.lock().unwrap_or_else(PoisonError::into_inner);
    let waited = PHASE_CHANGED.wait_timeout_while(current, time, |current| *current == phase);
    *waited.unwrap_or_else(PoisonError::into_inner).0
}

/// Moves to `next`, if the phase is one of `from`.
fn advance(from: &[Phase], next: Phase) -> bool {
    let mut current = PHASE.lock().unwrap_or_else(PoisonError::into_inner);
    let moves = from.contains(&current);
    *current = if moves { next } else { *current };
    PHASE_CHANGED.notify_all();
    moves
}

fn until(time: i64) -> Duration {
    Duration::from_nanos(time.saturating_sub(now()).max(0) as u64)
}

pub fn begin(settings: Settings) {
    if !fork::is_child()
        && now() < settings.until
        && let Err(reason) = start(settings)
    {
        complain(&reason);
    }
}

/// Starts recording this process, once it has started CUDA, or says why not.
pub fn start(settings: Settings) -> Result<(), String> {
    fork::watch();
    if fork::is_child() {
        return Err("it was forked during or after a recording. Spawn it instead".to_owned());
    }
    if !advance(&[Phase::Idle], Phase::Running) {
        return Err("it is being recorded already".to_owned());
    }
    // Our thread and CUPTI's inherit the mask.
    let _blocked = BlockedSignals::on_this_thread();
    Session::launch(settings).inspect_err(|_| _ = advance(&Phase::ACTIVE, Phase::Idle))
}

/// Ends what [`start`] began, with the work that the GPUs have finished.
pub fn stop() {
    request(Phase::Stopping);
}

fn complain(reason: &str) {
    stderr::warn(&format!("process {} runs unrecorded: {reason}.", process::id()));
}

/// Our thread does the work, so that an `exit` from anywhere cannot hang on our locks.
fn request(phase: Phase) {
    hook_guard(|| {
        if !fork::is_child()
            && !log::abandon_if_interrupted()
            && advance(&[Phase::Running, Phase::Flushing], phase)
        {
            wait_in(phase, PATIENCE);
        }
    });
}

extern "C" fn at_exit() {
    request(Phase::Exiting);
}

/// After Ctrl-C, Python goes on to kill itself, which skips `at_exit`.
extern "C" fn at_end_of_python() {
    request(Phase::Flushing);
}

struct Session {
    part: Part,
    described: Vec<u32>,
}

impl Session {
    fn launch(settings: Settings) -> Result<(), String> {
        let loaded = maps::executable();
        let rank = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"]
            .iter()
            .find_map(|name| env::var(name).ok()?.parse().ok());
        let first = Record::Process { pid: process::id(), rank, framework: framework(&loaded) };
        let mut part = Part::begin(&settings, first)
            .map_err(|error| format!("cannot write to {:?}: {error}", settings.file))?;
        let cupti = find_cupti::load(&loaded).inspect_err(|reason| give_up(&mut part, reason))?;
        preload::find_symbols();
        if let Some(warning) = sites::find_python(at_end_of_python) {
            part.write(&[Chunk::of([Record::Warning(warning)])], 0);
        }

        let tracing = Tracing::start(cupti, settings.extras);
        let tracing = tracing.inspect_err(|reason| give_up(&mut part, reason))?;
        if now() >= settings.from {
            open_window(settings.extras);
        } else {
            tracing.pause();
        }
        let session = Self { part, described: Vec::new() };
        static AT_EXIT: Once = Once::new();
        // SAFETY: this library is never unloaded.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(at_exit) });
        let run = move || {
            hook_guard(|| session.run(tracing, &settings));
            advance(&Phase::ACTIVE, Phase::Idle);
        };
        let thread = thread::Builder::new().name("busway-record".to_owned()).spawn(run);
        thread.map(drop).map_err(|error| format!("cannot start a thread: {error}"))
    }

    fn run(mut self, mut tracing: Tracing, settings: &Settings) {
        let mut phase = Phase::Running;
        if !log::is_open() {
            phase = wait_in(Phase::Running, until(settings.from));
            if phase != Phase::Running {
                self.part.write(&[Chunk::of([Record::End])], 0);
                return;
            }
            open_window(settings.extras);
            if let Err(error) = tracing.resume() {
                tracing.finish(true);
                log::close();
                give_up(&mut self.part, &error.to_string());
                return complain(&error.to_string());
            }
        }
        while ![Phase::Stopping, Phase::Exiting].contains(&phase) && now() < settings.until {
            phase = wait_in(Phase::Running, FLUSH_PERIOD.min(until(settings.until)));
            // Another thread may be capturing a graph.
            let _relaxed = RelaxedCapture::enter();
            tracing.flush();
            activities::new_period();
            self.write();
            if phase == Phase::Flushing {
                advance(&[phase], Phase::Running);
            }
        }
        let _relaxed = RelaxedCapture::enter();
        tracing.finish(phase != Phase::Exiting);
        self.write();
        if log::close() {
            self.part.write(&[Chunk::of([Record::End])], 0);
        }
    }

    fn write(&mut self) {
        let ((mut chunks, dropped), mut devices) =
            log::with_many(0, |log| (log.take(), log.devices.clone())).unwrap_or_default();
        devices.retain(|device| !self.described.contains(device));
        let describe = |&device: &u32| {
            let gpu = Device::get(device as usize).ok()?;
            Some(Record::Gpu { device, name: gpu.name().ok()?, address: gpu.pci_address().ok()? })
        };
        if !devices.is_empty() {
            chunks.insert(0, Chunk::of(devices.iter().filter_map(describe)));
        }
        if self.part.write(&chunks, dropped + log::take_missed()) {
            self.described.extend(devices);
        } else {
            log::with_many(0, Log::forget);
        }
    }
}

fn open_window(extras: Extras) {
    log::open();
    contents::switch(extras.contents);
    counters::start();
}

fn give_up(part: &mut Part, reason: &str) {
    let warning = Record::Warning(format!("Nothing was recorded: {reason}."));
    part.write(&[Chunk::of([warning, Record::End])], 0);
}

fn framework(loaded: &[Mapping]) -> Option<Framework> {
    let marks = [
        ("/libtorch", Framework::PyTorch),
        ("/jaxlib/", Framework::Jax),
        ("/cupy", Framework::CuPy),
    ];
    let is_loaded = |mark: &str| loaded.iter().any(|file| file.path.contains(mark));
    marks.into_iter().find(|mark| is_loaded(mark.0)).map(|mark| mark.1)
}
