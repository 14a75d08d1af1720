//! `busway record --every`.
//!
//! The recorder writes each window to a file of its own. As one ends, it takes the recording's place,
//! with a summary of each window before it. So the recording does not grow, and is always whole.

use std::{
    collections::VecDeque,
    fs::Permissions,
    io,
    os::unix::fs::PermissionsExt,
    path::{self, Path, PathBuf},
    process::Stdio,
    slice,
};

use anyhow::{Context, ensure};
use busway_analysis::report::history::{self, MAX_WINDOWS};
use busway_data::{Nanos, history::WindowSummary};
use busway_files::{OutputPath, cannot_write, folder_of};
use busway_import::trace;
use busway_probe::Recording;
use busway_record::{Settings, now};
use busway_render::{
    report::window_line,
    trace_report::{ReportOptions, TraceReport},
};
use clap::Args;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{Record, path_option, reporter};
use crate::{
    output::{notice, write_to},
    report_output::write_report,
};

const MIN_INTERVAL: Nanos = Nanos(100_000_000);
/// Files are made this many nanoseconds ahead, so that a slow report costs no window.
const LEAD_TIME: i64 = 10_000_000_000;

pub fn check(record: &Record, saved: Option<OutputPath<'_>>) -> anyhow::Result<()> {
    let Some((every, duration)) = record.every.zip(record.duration) else { return Ok(()) };
    ensure!(
        every > duration && every >= MIN_INTERVAL,
        "--every counts from one window's start to the next, so it must be longer than --duration, and at least {MIN_INTERVAL}"
    );
    ensure!(
        !saved.is_some_and(|saved| saved.is_stream()),
        "--every replaces the recording after each window, so give --save a file"
    );
    Ok(())
}

/// A failure, such as a full disk, costs one window.
fn warn(error: anyhow::Error) {
    notice(format_args!("{error:#}"));
}

#[derive(PartialEq, Serialize, Deserialize)]
enum Outcome {
    NoWork,
    Saved,
    NotSaved,
}

/// What the subprocess that saves a window needs to know.
#[derive(Args)]
pub struct WindowArgs {
    #[arg(long, hide = true, default_value_t)]
    window_start: i64,
    #[arg(long, hide = true)]
    window_target: Option<PathBuf>,
}

impl WindowArgs {
    /// Prints the window's summary, and saves the window if it has GPU work.
    pub fn save(&self, path: &Path, record: &Record) -> anyhow::Result<()> {
        let target = self.window_target.as_ref().context("--report-on is for busway's own use")?;
        let mut recording = Recording::reopen(path, Some(target))?;
        let contents = recording.complete(false, notice)?;
        let (files, options) = ([path.to_owned()], ReportOptions::default());
        let report =
            TraceReport::new(&files, trace::read, &options).map_err(anyhow::Error::msg)?.report;
        let duration = record.duration.map_or(0, |it| 0i64.saturating_add_unsigned(it.0));
        let summary = history::summary(&report, self.window_start, duration);
        let mut save = || -> anyhow::Result<()> {
            recording.add_history(slice::from_ref(&summary))?;
            recording.save(&contents).map(drop)
        };
        let outcome = match contents.has_gpu_work.then(&mut save) {
            None => Outcome::NoWork,
            Some(Ok(())) => Outcome::Saved,
            Some(Err(error)) => {
                warn(error);
                Outcome::NotSaved
            }
        };
        if outcome == Outcome::Saved
            && record.output.result_path().is_some_and(|it| !it.is_stream())
        {
            write_report(&options, slice::from_ref(target), &record.output, io::stderr())
                .map_or_else(warn, drop);
        }
        let answer = serde_json::to_string(&(summary, outcome))?;
        write_to(io::stdout(), &answer).map(drop)
    }
}

pub struct Windows {
    folder: TempDir,
    settings: Settings,
    command_start: i64,
    target: PathBuf,
    prints_lines: bool,
    /// The windows that have files, the earliest first.
    pending: VecDeque<(Settings, Recording)>,
    next_number: i64,
    history: Vec<WindowSummary>,
    /// The start of the last window with work.
    last_start: Option<i64>,
    /// That window's file, if it could not take the recording's place.
    unsaved: Option<Recording>,
}

impl Windows {
    /// Points the settings at a new folder, with the first windows' files.
    pub fn new(
        record: &Record,
        recording: &Recording,
        settings: &mut Settings,
        command_start: i64,
    ) -> anyhow::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("busway-windows-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(folder_of(&recording.path))
            .with_context(|| cannot_write(&recording.path))?;
        settings.file = path::absolute(folder.path())?;
        let mut windows = Self {
            folder,
            settings: settings.clone(),
            command_start,
            target: record.save.clone().unwrap_or_else(|| recording.path.clone()),
            prints_lines: !record.quiet && record.output.can_print_notices(),
            pending: VecDeque::new(),
            next_number: 0,
            history: Vec::new(),
            last_start: None,
            unsaved: None,
        };
        windows.create_files(command_start).map(|()| windows)
    }

    /// The recorder opens a window's file as the one before ends. A window that has begun gets none,
    /// and nor does any while the reports are far behind.
    fn create_files(&mut self, now: i64) -> anyhow::Result<()> {
        let two_intervals = self.settings.every.saturating_mul(2);
        let horizon = now.max(self.settings.from).saturating_add(two_intervals.max(LEAD_TIME));
        loop {
            let window = self.settings.window(self.next_number);
            if window.from >= horizon {
                return Ok(());
            }
            self.next_number += 1;
            let is_behind = self.pending.front().is_some_and(|it| it.0.until < now - LEAD_TIME);
            if window.from >= now && !is_behind {
                let recording = Recording::of_window(&window)?;
                self.pending.push_back((window, recording));
            }
        }
    }

    /// Saves each window until the command ends, and returns the recording to report on.
    pub fn run(
        mut self,
        empty: Recording,
        has_ended_by: impl Fn(i64) -> bool,
    ) -> anyhow::Result<Recording> {
        let until = |windows: &Self| match windows.pending.front() {
            Some((window, _)) => window.until,
            None => windows.settings.window(windows.next_number).until,
        };
        while !has_ended_by(until(&self)) {
            self.save_first().unwrap_or_else(warn);
            self.create_files(now()).unwrap_or_else(warn);
        }
        // A window that the command's end cut short would say less than the one before.
        let end = now();
        while self.pending.front().is_some_and(|(window, _)| {
            window.until <= end || (window.from <= end && self.last_start.is_none())
        }) {
            self.save_first().unwrap_or_else(warn);
        }
        let Some(last_start) = self.last_start else { return Ok(empty) };
        empty.remove_temporary();
        self.pending.iter().for_each(|(_, recording)| recording.discard());
        self.folder.disable_cleanup(self.unsaved.is_some());
        let mut recording =
            self.unsaved.map_or_else(|| Recording::reopen(&self.target, None), Ok)?;
        self.history.retain(|window| window.start_ns > last_start);
        recording.add_history(&self.history).map(|()| recording)
    }

    fn save_first(&mut self) -> anyhow::Result<()> {
        let Some((window, mut recording)) = self.pending.pop_front() else { return Ok(()) };
        let start = window.from - self.command_start;
        let options = [
            format!("--window-start={start}").into(),
            path_option("--window-target=", &self.target),
        ];
        let answer = recording.add_history(&self.history).and_then(|()| {
            let output = reporter(&window.file, options).stderr(Stdio::inherit()).output()?;
            ensure!(output.status.success(), "a window could not be read ({})", output.status);
            Ok(serde_json::from_slice::<(WindowSummary, Outcome)>(&output.stdout)?)
        });
        let (summary, outcome) = answer.inspect_err(|_| recording.discard())?;
        if self.prints_lines {
            notice(window_line(&summary));
        }
        if outcome != Outcome::NoWork {
            self.last_start = Some(start);
            self.unsaved.take().iter().for_each(Recording::discard);
        }
        match outcome {
            Outcome::NotSaved => self.unsaved = Some(recording),
            _ => recording.discard(),
        }
        self.history.push(summary);
        self.history = history::thinned(&self.history, MAX_WINDOWS - 1);
        Ok(())
    }
}
