//! The report on one job's trace files, as text or as a page, for the command and for Python.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use busway_analysis::report::{Report, Selection, of_job, report};
use busway_data::{Link, Rate, trace::Trace};

use crate::{
    html::to_html,
    report::{Timeline, document},
    text::to_text,
};

#[derive(Default)]
pub struct ReportOptions<'a> {
    pub selection: Selection,
    /// The PCIe bandwidth from pinned memory, if the user gave it.
    pub rate: Option<Rate>,
    /// The links for which to predict the time.
    pub links: &'a [Link],
}

/// Reads the traces in a file. The caller passes it in, because this crate reads no files.
pub type TraceReader<E> = fn(&Path) -> Result<Vec<Trace>, E>;

pub struct TraceReport<'a, E> {
    pub report: Report,
    options: &'a ReportOptions<'a>,
    read: TraceReader<E>,
    /// The slowest rank's file, and its index among that file's traces.
    origin: (&'a Path, usize),
    /// That rank's trace, if its file was the last to be read.
    trace: Option<Trace>,
}

impl<'a, E: Display> TraceReport<'a, E> {
    /// Holds one file in memory at a time. An error is a message for the user.
    pub fn new(
        files: &'a [PathBuf],
        read: TraceReader<E>,
        options: &'a ReportOptions<'a>,
    ) -> Result<Self, String> {
        let (mut ranks, mut origins, mut traces) = (Vec::new(), Vec::new(), Vec::new());
        for file in files {
            traces.clear();
            traces = read_selection(file, read, &options.selection)?;
            for (index, trace) in traces.iter().enumerate() {
                let name = match trace.pid.filter(|_| traces.len() > 1) {
                    Some(pid) => format!("{}, process {pid}", file.display()),
                    None => file.display().to_string(),
                };
                ranks.push(report(&name, trace, options.rate, options.links));
                origins.push((file.as_path(), index));
            }
        }
        let (report, straggler) =
            of_job(ranks).ok_or("the folder has no files. Give a trace, or a folder of them")?;
        let (origin, is_held) = (origins[straggler], straggler + traces.len() >= origins.len());
        let trace = is_held.then(|| traces.swap_remove(origin.1));
        Ok(Self { report, options, read, origin, trace })
    }

    /// Returns the trace that the report is about, which may have to be read again.
    pub fn take_trace(&mut self) -> Result<Option<Trace>, String> {
        if let Some(held) = self.trace.take() {
            return Ok(Some(held));
        }
        let (file, index) = self.origin;
        Ok(read_selection(file, self.read, &self.options.selection)?.into_iter().nth(index))
    }

    pub fn text(&self) -> String {
        to_text(&document(&self.report, None))
    }

    pub fn html(&self, trace: Option<&Trace>) -> String {
        let timeline = trace.map(|trace| Timeline::of(trace, &self.report));
        to_html("busway report", &document(&self.report, timeline))
    }
}

/// Leaves out the processes that lack the selected range.
fn read_selection<E: Display>(
    file: &Path,
    read: TraceReader<E>,
    selection: &Selection,
) -> Result<Vec<Trace>, String> {
    let mut traces = read(file).map_err(|error| format!("cannot read {file:?}: {error}"))?;
    let mut ranges = Vec::new();
    traces.retain_mut(|trace| {
        selection.apply(trace).map_err(|names| ranges = names.max(ranges.clone())).is_ok()
    });
    match (&traces[..], &ranges[..]) {
        ([], []) => {
            Err(format!("{file:?} has no NVTX ranges or profiler steps. Use --start and --end"))
        }
        ([], names) => {
            Err(format!("{file:?} has no range of that name. It has {}", names.join(", ")))
        }
        _ => Ok(traces),
    }
}
