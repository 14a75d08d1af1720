//! `busway record`.

mod repeated;

use std::{
    env,
    ffi::OsString,
    fs, io,
    path::{self, Path, PathBuf},
    process::{Command, ExitCode},
    slice,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context, ensure};
use busway_data::Nanos;
use busway_files::OutputKind;
use busway_probe::{Recording, Saved};
use busway_record::{Extras, Settings, now};
use busway_render::trace_report::ReportOptions;
use clap::Args;

use self::repeated::Windows;
use super::report::parse_offset;
use crate::{
    child::{SignalForwarder, cannot_start},
    gpus::missing_gpu,
    output::{Output, notice},
    preload::Preload,
    report_output::{ReportFormats, write_report},
};

/// CUDA and NVTX each load the library that one of these names.
const INJECTION_VARIABLES: [&str; 2] = ["CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"];
/// The nanoseconds to wait after the recording window for every process's last flush.
const GRACE: i64 = 1_000_000_000;

#[derive(Args)]
#[command(override_usage = "busway record [OPTIONS] -- COMMAND...")]
pub struct Record {
    /// Where the recording goes. Only --force lets it replace a file [default: PROGRAM.busway, numbered if that exists]
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Start recording this long after the command starts, such as 2min
    #[arg(long, value_name = "TIME", value_parser = parse_offset)]
    delay: Option<Nanos>,
    /// Record for this long, and report then. The command keeps running
    #[arg(long, value_name = "TIME")]
    duration: Option<Nanos>,
    /// Repeat the window of --duration at this interval, such as 30min, and report how the job changed
    #[arg(long, value_name = "TIME", requires = "duration", conflicts_with = "counters")]
    every: Option<Nanos>,
    /// Take no samples of the host's stacks
    #[arg(long)]
    no_stacks: bool,
    /// Hash what is copied, to find repeated H2D copies and needless round trips
    #[arg(long)]
    contents: bool,
    /// Count what each kernel loads and stores, in system and device memory. Kernels then run one at a time
    #[arg(long)]
    counters: bool,
    /// Run the command under `busway run` as well
    #[arg(long)]
    accelerate: bool,
    /// Print no report
    #[arg(short, long)]
    quiet: bool,
    /// Only complete this recording and report on it
    #[arg(long, hide = true)]
    report_on: Option<PathBuf>,
    #[command(flatten)]
    window: repeated::WindowArgs,
    #[command(flatten)]
    output: Output<ReportFormats>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Record {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        if let Some(path) = &self.report_on {
            // If memory runs out, the kernel should kill this process rather than the job.
            let _ = fs::write("/proc/self/oom_score_adj", "1000");
            if self.every.is_some() {
                return self.window.save(path, &self).map(|()| ExitCode::SUCCESS);
            }
            let mut recording = Recording::reopen(path, self.save.as_deref())?;
            self.report(&mut recording, false, missing_gpu().is_some())?;
            return Ok(ExitCode::SUCCESS);
        }
        if let Some(file) = self.output.file() {
            let is_recording =
                file.extension().is_some_and(|kind| kind.eq_ignore_ascii_case("busway"));
            ensure!(!is_recording, "-o takes the report. For the recording, give --save {file:?}");
        }
        ensure!(
            !(self.contents && self.accelerate),
            "--accelerate hides the program's buffers from --contents. Record once with each"
        );
        let saved = self.save.as_ref().map(|path| self.output.path(path, OutputKind::Recording));
        repeated::check(&self, saved)?;
        self.output.check_against(&self.command, saved)?;
        let mut forwarder = SignalForwarder::new();
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        self.inject_into(&mut command)?;
        let recording = match saved {
            Some(path) => Recording::create(path),
            None => Recording::named_for(&self.command),
        }?;
        let no_gpu = missing_gpu().inspect(|error| {
            notice(format_args!("no GPU to record: {error}. Running the command anyway."));
        });

        let started = now();
        let from = started.saturating_add_unsigned(self.delay.map_or(0, |delay| delay.0));
        let until =
            self.duration.map_or(i64::MAX, |duration| from.saturating_add_unsigned(duration.0));
        let file = path::absolute(&recording.path)?;
        let extras =
            Extras { stacks: !self.no_stacks, contents: self.contents, counters: self.counters };
        let every = self.every.map_or(0, |every| 0i64.saturating_add_unsigned(every.0));
        let mut settings = Settings { file, token: recording.token, from, until, every, extras };
        let windows = self.every.map(|_| Windows::new(&self, &recording, &mut settings, started));
        let windows = windows.transpose().inspect_err(|_| recording.discard())?;
        command.envs(settings.variables());

        let child = match forwarder.start(&mut command) {
            Ok(child) => child,
            Err(error) => {
                recording.discard();
                return Ok(cannot_start(&self.command[0], &error));
            }
        };

        let (ended, ending) = mpsc::channel();
        let has_ended_by = move |time: i64| {
            let wait = time.saturating_add(GRACE).saturating_sub(now()).max(0) as u64;
            ending.recv_timeout(Duration::from_nanos(wait)) != Err(RecvTimeoutError::Timeout)
        };
        let this = &self;
        let status = thread::scope(|scope| {
            scope.spawn(move || {
                // The command's status matters more than our report.
                let report = |mut recording| this.report(&mut recording, true, no_gpu.is_some());
                match windows {
                    Some(windows) => windows.run(recording, has_ended_by).and_then(report),
                    None if has_ended_by(until) => report(recording),
                    None => report_in_subprocess(&recording.path).inspect(|()| {
                        // Until it ends, the command may add its last records under the temporary name.
                        has_ended_by(i64::MAX);
                        recording.remove_temporary();
                    }),
                }
                .unwrap_or_else(|error| notice(format_args!("{error:#}")));
            });
            // Either output may name stdout.
            let status = forwarder.wait(
                child,
                self.output.file().is_some() || saved.is_some_and(|saved| saved.is_stream()),
            );
            forwarder.end();
            let _ = ended.send(());
            status
        })?;
        forwarder.repeat_interrupt(status);
        Ok(status.into())
    }

    fn inject_into(&self, command: &mut Command) -> anyhow::Result<()> {
        let preload = Preload::cached()?;
        let recorder = preload.recorder()?;
        if let Some(other) = env::var_os(INJECTION_VARIABLES[0]).filter(|other| !other.is_empty()) {
            notice(format_args!(
                "CUDA loads one profiler, so busway takes the place of {other:?}."
            ));
        }
        command.envs(INJECTION_VARIABLES.map(|name| (name, &recorder)));
        if self.accelerate {
            preload.load_into(command);
        }
        Ok(())
    }

    fn report(
        &self,
        recording: &mut Recording,
        has_ended: bool,
        lacks_gpu: bool,
    ) -> anyhow::Result<()> {
        let contents = recording
            .complete(has_ended, notice)
            .with_context(|| format!("cannot read {:?}", recording.path))?;
        let saved = recording.save(&contents)?;
        let path = if let Saved::InFile(path) = &saved { path } else { &recording.path };
        let is_for_a_program = self.output.file().is_some() || !self.output.can_print_notices();
        let written = (is_for_a_program || contents.has_work && !self.quiet).then(|| {
            write_report(
                &ReportOptions::default(),
                slice::from_ref(path),
                &self.output,
                io::stderr(),
            )
        });
        if has_ended {
            recording.remove_temporary();
        }
        written.transpose()?;
        let closing_notice = match contents.processes {
            _ if contents.has_work => (!self.quiet && matches!(saved, Saved::InFile(_)))
                .then(|| format!("saved {path:?}, for `busway report` and `busway compare`.")),
            _ if lacks_gpu || contents.has_failures => None,
            processes if contents.finished < processes && has_ended => Some(
                "the command was killed, or called _exit, before its first records were written."
                    .to_owned(),
            ),
            _ if self.delay.or(self.duration).is_some() => {
                Some("no GPU work fell in the window of --delay and --duration.".to_owned())
            }
            0 => {
                Some("the command never started CUDA, or cleared its environment first.".to_owned())
            }
            _ => Some("the command started CUDA, but gave the GPU no work.".to_owned()),
        };
        let kept = self.save.as_ref().filter(|_| matches!(saved, Saved::No));
        let kept = kept.map(|old| format!("no GPU work was recorded, so {old:?} is as it was."));
        if self.output.can_print_notices() {
            closing_notice.into_iter().chain(kept).for_each(notice);
        }
        if !contents.has_work && self.save.is_none() {
            recording.discard();
        }
        Ok(())
    }
}

/// Reports run in a subprocess while the command does, since it would be killed if this process
/// crashed.
fn reporter(path: &Path, options: impl IntoIterator<Item = OsString>) -> Command {
    let mut reporter = Command::new("/proc/self/exe");
    reporter.arg("record").arg(path_option("--report-on=", path));
    reporter.args(options).args(env::args_os().skip(2));
    reporter
}

fn path_option(name: &str, path: &Path) -> OsString {
    [name.as_ref(), path.as_os_str()].into_iter().collect()
}

fn report_in_subprocess(path: &Path) -> anyhow::Result<()> {
    let status = reporter(path, None).status()?;
    ensure!(status.success(), "the report failed ({status}). Try `busway report` on {path:?}");
    Ok(())
}
