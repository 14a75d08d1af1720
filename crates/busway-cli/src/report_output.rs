//! Analyses traces and writes their report, for `report`, `record` and `compare`.

use std::{io::Write, path::PathBuf};

use busway_analysis::report::Report;
use busway_import::trace;
use busway_render::{
    report::to_perfetto,
    trace_report::{ReportOptions, TraceReport},
};

use crate::output::{Format, Formats, Output, notice};

pub struct ReportFormats;

impl Formats for ReportFormats {
    const ALL: &[Format] = &[Format::Text, Format::Json, Format::Html, Format::Perfetto];
}

/// Prints the report's warnings on stderr.
pub fn analyse<'a>(
    files: &'a [PathBuf],
    options: &'a ReportOptions<'a>,
) -> anyhow::Result<TraceReport<'a, trace::Error>> {
    let analysed = TraceReport::new(files, trace::read, options).map_err(anyhow::Error::msg)?;
    analysed.report.warnings.iter().for_each(notice);
    Ok(analysed)
}

pub fn write_report(
    options: &ReportOptions<'_>,
    files: &[PathBuf],
    output: &Output<ReportFormats>,
    stream: impl Write,
) -> anyhow::Result<Report> {
    let mut analysed = analyse(files, options)?;
    let has_timeline = matches!(output.format(), Format::Html | Format::Perfetto);
    let trace =
        if has_timeline { analysed.take_trace().map_err(anyhow::Error::msg)? } else { None };
    let other = |format| match (format, &trace) {
        (Format::Html, trace) => analysed.html(trace.as_ref()),
        (Format::Perfetto, Some(trace)) => to_perfetto(&analysed.report, trace),
        _ => analysed.text(),
    };
    output.write(&analysed.report, other, stream)?;
    Ok(analysed.report)
}
