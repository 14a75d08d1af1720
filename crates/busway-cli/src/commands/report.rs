//! `busway report`.

use std::{
    io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, anyhow, ensure};
use busway_analysis::report::{self, Selection, of_job};
use busway_data::{Link, Nanos, ParseError, Rate, parse_percent, trace::Trace};
use busway_render::{
    report::{Timeline, document, to_perfetto},
    to_html, to_text,
};
use clap::Args;

use crate::{
    exit,
    output::{Format, Formats, Output, notice},
    source,
};

/// Explain a GPU trace: a verdict, ranked fixes, and what each would gain
#[derive(Args)]
pub struct Report {
    /// A trace from torch.profiler, JAX or Nsight Systems. Several, or a folder, are one job's ranks
    #[arg(required = true, value_name = "FILE")]
    paths: Vec<PathBuf>,
    /// Leave out what starts before this time, counted from the first GPU work, such as 1.5s
    #[arg(long, value_name = "TIME", value_parser = parse_offset)]
    start: Option<Nanos>,
    /// And what starts after this one
    #[arg(long, value_name = "TIME")]
    end: Option<Nanos>,
    /// Keep only what was issued in this NVTX range or profiler step
    #[arg(long, value_name = "NAME")]
    range: Option<String>,
    /// The link's rate from pinned memory, such as 25GB/s
    #[arg(long, value_name = "RATE")]
    pinned_rate: Option<Rate>,
    /// Or take it from a machine saved with --save, or from a dump
    #[arg(long, value_name = "FILE", conflicts_with = "pinned_rate")]
    machine: Option<PathBuf>,
    /// Predict the time on this link, such as gen4x8. May be repeated [default: gen3 to gen6, x16]
    #[arg(long)]
    link: Vec<Link>,
    /// Exit with 1 if exposed copies with the host take more than this share of a GPU's span, such as 20%
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,
    #[command(flatten)]
    output: Output<Self>,
}

impl Formats for Report {
    const ALL: &[Format] = &[Format::Text, Format::Json, Format::Html, Format::Perfetto];
}

fn parse_offset(text: &str) -> Result<Nanos, ParseError> {
    let is_zero = text.trim_end_matches(char::is_alphabetic).trim().parse() == Ok(0.0);
    if is_zero { Ok(Nanos(0)) } else { text.parse() }
}

pub fn read(path: &Path) -> anyhow::Result<Trace> {
    busway_import::trace::read(path).with_context(|| format!("cannot read {path:?}"))
}

impl Report {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let files = source::files_in(&self.paths)?;
        self.output.check(files.iter().chain(&self.machine))?;
        ensure!(
            self.end.is_none_or(|end| self.start < Some(end)),
            "--end must be later than --start"
        );
        let rate = self.rate()?;

        // One rank is in memory at a time.
        let (mut ranks, mut last) = (Vec::new(), None);
        for file in &files {
            drop(last.take());
            let trace = last.insert(self.selected(file)?);
            ranks.push(report::report(&file.display().to_string(), trace, rate, &self.link));
        }
        let (result, straggler) =
            of_job(ranks).context("the folder has no files. Give a trace, or a folder of them")?;
        result.warnings.iter().for_each(notice);
        let is_drawn = matches!(self.output.format(), Format::Html | Format::Perfetto);
        let trace = match last.filter(|_| !is_drawn || straggler + 1 == files.len()) {
            Some(trace) => trace,
            None => self.selected(&files[straggler])?,
        };
        let other = |format| match format {
            Format::Html => {
                to_html("busway report", &document(&result, Some(Timeline::of(&trace))))
            }
            Format::Perfetto => to_perfetto(&result, &trace),
            _ => to_text(&document(&result, None)),
        };
        self.output.write(&result, other, io::stdout())?;

        let failure = self.fail_above.and_then(|limit| result.gate_failure(limit));
        failure.iter().for_each(notice);
        Ok(failure.map_or(0, |_| exit::GATE_FAILED).into())
    }

    fn rate(&self) -> anyhow::Result<Option<Rate>> {
        let Some(path) = &self.machine else { return Ok(self.pinned_rate) };
        let machine = source::read_named(path)?;
        let rate = report::pinned_rate_of(&machine);
        rate.map(Some)
            .with_context(|| format!("{path:?} shows no GPU's link. Give --pinned-rate instead"))
    }

    fn selected(&self, file: &Path) -> anyhow::Result<Trace> {
        let mut trace = read(file)?;
        let selection = Selection { start: self.start, end: self.end, range: self.range.clone() };
        selection.apply(&mut trace).map_err(|names| match &names[..] {
            [] => anyhow!("{file:?} has no NVTX ranges or profiler steps. Use --start and --end"),
            names => anyhow!("{file:?} has no range of that name. It has {}", names.join(", ")),
        })?;
        Ok(trace)
    }
}
