//! `busway bench`.

use std::{io, process::ExitCode};

use anyhow::{bail, ensure};
use busway_analysis::bench::bench;
use busway_data::{Bytes, cases, measurement::Cause};
use busway_probe::{Plan, Sizes};
use busway_render::{Document, to_csv, to_text};
use clap::{Args, ValueEnum};
use serde_json::json;

use crate::{
    exit,
    output::{Format, Formats, Output, drawn, notice},
    source::Source,
};

/// Measure what this machine's links can do
#[derive(Args)]
pub struct Bench {
    #[arg(default_value = "link", ignore_case = true)]
    suite: Suite,
    /// Run only these cases: names, or parts of names such as `pinned` or `both/up`
    #[arg(long, value_name = "CASES", value_delimiter = ',', value_parser = parse_pattern)]
    only: Vec<Cases>,
    /// Leave these cases out
    #[arg(long, value_name = "CASES", value_delimiter = ',', value_parser = parse_pattern)]
    skip: Vec<Cases>,
    /// Use this one size, such as 512MiB [default: 4 B to 1 GiB]
    #[arg(long, conflicts_with = "machine")]
    size: Option<Bytes>,
    /// List the cases, and run none
    #[arg(long, conflicts_with_all = ["machine", "save"])]
    list: bool,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    output: Output<Self>,
}

impl Formats for Bench {
    const ALL: &[Format] = &[Format::Text, Format::Json, Format::Html, Format::Csv];
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// Every kind of copy, in each direction and at every size
    Link,
}

#[derive(Clone)]
struct Cases(Vec<&'static str>);

fn parse_pattern(pattern: &str) -> anyhow::Result<Cases> {
    let cases = Plan::matching(pattern);
    ensure!(!cases.is_empty(), "no case has that name or part. See `busway bench --list`");
    Ok(Cases(cases))
}

impl Bench {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let Suite::Link = self.suite;
        self.output.check(self.source.files())?;
        let is_in =
            |patterns: &[Cases], case: &str| patterns.iter().any(|cases| cases.0.contains(&case));
        let is_chosen = |case: &str| {
            (self.only.is_empty() || is_in(&self.only, case)) && !is_in(&self.skip, case)
        };
        let chosen: Vec<_> = cases::ALL.iter().copied().filter(|case| is_chosen(case.0)).collect();
        ensure!(!chosen.is_empty(), "--skip leaves none of the cases");
        if self.list {
            return self.list(&chosen);
        }

        if let Some(size) = self.size {
            notice(format_args!("read as a size of {} bytes", busway_data::Count(size.0)));
        }
        let plan = Plan {
            cases: chosen.iter().map(|case| case.0).collect(),
            sizes: self.size.map_or(Sizes::Sweep, Sizes::One),
        };
        let mut machine = self.source.get(plan)?;
        machine.measurements.retain(|measurement| is_chosen(&measurement.key.case));
        machine.failures.retain(|failure| is_chosen(&failure.key.case));

        let result = bench(&machine);
        let other = |format| {
            if format == Format::Csv {
                to_csv(&result)
            } else {
                drawn(&result, format, "busway bench link")
            }
        };
        self.output.write(&result, other, io::stdout())?;
        Ok(match () {
            () if machine.failures.iter().any(|failure| failure.cause == Cause::WrongBytes) => {
                exit::GATE_FAILED
            }
            () if machine.measurements.is_empty() && self.source.machine.is_none() => exit::NO_GPU,
            () => 0,
        }
        .into())
    }

    fn list(&self, chosen: &[cases::Case]) -> anyhow::Result<ExitCode> {
        if ![Format::Text, Format::Json].contains(&self.output.format()) {
            bail!("--list writes text or JSON");
        }
        let listed: Vec<_> =
            chosen.iter().map(|(name, what)| json!({ "case": name, "times": what })).collect();
        let mut document = Document::default();
        document.table(
            &["case", "what it times"],
            chosen.iter().map(|&(name, what)| vec![name.to_owned(), what.to_owned()]),
        );
        self.output.write(&json!({ "cases": listed }), |_| to_text(&document), io::stdout())?;
        Ok(ExitCode::SUCCESS)
    }
}
