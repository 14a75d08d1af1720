//! `busway compare`.

use std::{
    io,
    path::{Path, PathBuf},
    process::ExitCode,
    slice,
};

use anyhow::{Context, bail};
use busway_analysis::{
    compare::compare,
    fleet::{MachineSummary, Unreadable, compare_fleet},
    report::BeforeAfter,
};
use busway_data::machine::Machine;
use busway_files::Inputs;
use busway_import::{Head, trace};
use busway_render::{Render, ToJson, trace_report::ReportOptions};
use clap::Args;

use crate::{
    output::{Format, Formats, Output, render_as},
    report_output::analyse,
    source,
};

const TITLE: &str = "busway compare";
const TOO_FEW: &str = "there is nothing to compare with. Give two machines or more, or two traces";

/// Explain the difference between two machines or two traces, or find the outliers among many machines
#[derive(Args)]
pub struct Compare {
    /// Machines saved with --save, dumps that --machine reads, or folders of them; or two traces
    #[arg(required = true, value_name = "FILE")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    output: Output<Self>,
}

impl Formats for Compare {
    const ALL: &[Format] = &[Format::Text, Format::Json, Format::Html];
}

impl Compare {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let files = Inputs::expand(&self.paths, self.output.file())?;
        self.output
            .check(&Inputs::of(files.iter().flat_map(|file| trace::files_of(file))), None)?;
        let is_trace = |file: &PathBuf| {
            file.is_file() && Head::of(file).is_ok_and(|head| trace::is_trace(&head))
        };
        match &files[..] {
            [before, after] if is_trace(before) || is_trace(after) => {
                let options = ReportOptions::default();
                let explain = |file| anyhow::Ok(analyse(slice::from_ref(file), &options)?.report);
                self.write(&BeforeAfter::new(explain(before)?, explain(after)?))
            }
            [] => bail!(TOO_FEW),
            [only] if is_trace(only) => bail!(TOO_FEW),
            [_] => self.compare_named(&files),
            [_, _] if self.paths.len() == 2 => self.compare_named(&files),
            files => self.survey(files),
        }?;
        Ok(ExitCode::SUCCESS)
    }

    /// With one or two files, an unreadable one is an error.
    fn compare_named(&self, files: &[PathBuf]) -> anyhow::Result<()> {
        let mut machines = Vec::new();
        for file in files {
            machines.extend(machines_in(file).with_context(|| format!("cannot read {file:?}"))?);
        }
        match &machines[..] {
            [] | [_] => bail!(TOO_FEW),
            [first, second] => self.write(&compare([(&first.0, &first.1), (&second.0, &second.1)])),
            _ => self.write(&compare_fleet(
                &Vec::from_iter(machines.into_iter().map(member)),
                Vec::new(),
            )),
        }
    }

    /// With many files, an unreadable one is listed, so that it does not hide the rest.
    fn survey(&self, files: &[PathBuf]) -> anyhow::Result<()> {
        let (mut members, mut unreadable) = (Vec::new(), Vec::new());
        for file in files {
            match machines_in(file) {
                Ok(machines) => members.extend(machines.into_iter().map(member)),
                Err(error) => unreadable.push(Unreadable {
                    file: file.display().to_string(),
                    reason: error.to_string(),
                }),
            }
        }
        if let ([], [Unreadable { file, reason }, ..]) = (&members[..], &unreadable[..]) {
            bail!("none of the files is a machine. The first, {file:?}: {reason}");
        }
        self.write(&compare_fleet(&members, unreadable))
    }

    fn write(&self, result: &(impl Render + ToJson)) -> anyhow::Result<()> {
        self.output.write(result, |format| render_as(result, format, TITLE), io::stdout())
    }
}

/// Returns each machine in the file, with its name.
fn machines_in(file: &Path) -> Result<Vec<(String, Machine)>, busway_import::Error> {
    let machines = busway_import::read_machines(source::open(file)?)?;
    let count = machines.len();
    let name = |number: usize| match count {
        1 => file.display().to_string(),
        _ => format!("{} (machine {number})", file.display()),
    };
    Ok((1..).map(name).zip(machines).collect())
}

fn member((name, machine): (String, Machine)) -> MachineSummary {
    MachineSummary::new(name, &machine)
}
