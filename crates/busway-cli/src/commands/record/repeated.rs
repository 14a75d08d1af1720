//! `busway record --every`.
//!
//! The recorder writes each window to a file of its own. As one ends, it takes the recording's place,
//! with a summary of each window before it. So the recording does not grow, and is always whole.

use std::{
    collections::VecDeque,
    io,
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
        let summary = history::summary(&report, self.window_start);
        if contents.has_gpu_work {
            recording.add_history(slice::from_ref(&summary))?;
            recording.save(&contents)?;
            if record.output.result_path().is_some_and(|path| !path.is_stream()) {
                write_report(&options, slice::from_ref(target), &record.output, io::stderr())
                    .map_or_else(|error| notice(format_args!("{error:#}")), drop);
            }
        }
        let answer = serde_json::to_string(&(summary, contents.has_gpu_work))?;
        write_to(io::stdout(), &answer).map(drop)
    }
}

pub struct Windows {
    _folder: TempDir,
    settings: Settings,
    command_start: i64,
    target: PathBuf,
    prints_lines: bool,
    /// The windows that have files, the earliest first.
    pending: VecDeque<(Settings, Recording)>,
    next_number: i64,
    history: Vec<WindowSummary>,
    /// The start of the last window that was saved.
    saved_start: Option<i64>,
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
            .tempdir_in(folder_of(&recording.path))
            .with_context(|| cannot_write(&recording.path))?;
        settings.file = path::absolute(folder.path())?;
        let mut windows = Self {
            _folder: folder,
            settings: settings.clone(),
            command_start,
            target: record.save.clone().unwrap_or_else(|| recording.path.clone()),
            prints_lines: !record.quiet && record.output.can_print_notices(),
            pending: VecDeque::new(),
            next_number: 0,
            history: Vec::new(),
            saved_start: None,
        };
        windows.create_files(command_start).map(|()| windows)
    }

    /// The recorder opens a window's file as the one before ends. A window that has begun gets none.
    fn create_files(&mut self, now: i64) -> anyhow::Result<()> {
        let two_intervals = self.settings.every.saturating_mul(2);
        let horizon = now.max(self.settings.from).saturating_add(two_intervals.max(LEAD_TIME));
        loop {
            let window = self.settings.window(self.next_number);
            if window.from >= horizon {
                return Ok(());
            }
            self.next_number += 1;
            if window.from >= now {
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
        // A failure, such as a full disk, costs one window.
        let warn = |error: anyhow::Error| notice(format_args!("{error:#}"));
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
            window.until <= end || (window.from <= end && self.saved_start.is_none())
        }) {
            self.save_first().unwrap_or_else(warn);
        }
        let Some(saved_start) = self.saved_start else { return Ok(empty) };
        empty.remove_temporary();
        let mut recording = Recording::reopen(&self.target, None)?;
        self.history.retain(|window| window.start_ns > saved_start);
        recording.add_history(&self.history).map(|()| recording)
    }

    fn save_first(&mut self) -> anyhow::Result<()> {
        let Some((window, mut recording)) = self.pending.pop_front() else { return Ok(()) };
        let start = window.from - self.command_start;
        let options = [
            format!("--window-start={start}").into(),
            path_option("--window-target=", &self.target),
        ];
        let output = recording.add_history(&self.history).and_then(|()| {
            Ok(reporter(&window.file, options).stderr(Stdio::inherit()).output()?)
        });
        recording.discard();
        let output = output?;
        ensure!(output.status.success(), "a window could not be saved ({})", output.status);
        let (summary, was_saved): (WindowSummary, bool) = serde_json::from_slice(&output.stdout)?;
        if self.prints_lines {
            notice(window_line(&summary));
        }
        self.saved_start = was_saved.then_some(start).or(self.saved_start);
        self.history.push(summary);
        self.history = history::thinned(&self.history, MAX_WINDOWS - 1);
        Ok(())
    }
}
