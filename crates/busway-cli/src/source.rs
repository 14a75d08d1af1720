//! Where a command's machine comes from, this one or a file, and `--save`.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
};

use anyhow::Context;
use busway_data::machine::Machine;
use busway_files::{Inputs, OutputKind, OutputPath, STANDARD_STREAM};
use busway_probe::{Plan, Probe, Progress, probe};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use crate::{
    gpus::Gpus,
    output::{Formats, Output},
};

#[derive(Args)]
pub struct MachineSource {
    /// Read a saved machine, `lspci -vv`, `nvidia-smi -q` or nvidia-bug-report.log.gz; - is stdin
    #[arg(long, value_name = "FILE", conflicts_with = "load_busy")]
    pub machine: Option<PathBuf>,
    /// Keep the raw data, for --machine and `busway compare`; - is stdout
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    gpus: Gpus,
    /// Benchmark a GPU even if another program is using it
    #[arg(long)]
    pub load_busy: bool,
}

impl MachineSource {
    /// Checks the command's outputs against this input and each other.
    pub fn check(&self, output: &Output<impl Formats>) -> anyhow::Result<()> {
        output.check(&Inputs::of(&self.machine), self.saved(output))
    }

    fn saved(&self, output: &Output<impl Formats>) -> Option<OutputPath<'_>> {
        self.save.as_ref().map(|path| output.path(path, OutputKind::Machine))
    }

    /// Reads the machine, or else measures this one, and saves it if asked to.
    pub fn get(
        &self,
        output: &Output<impl Formats>,
        measure: impl FnOnce(Progress<'_>) -> anyhow::Result<Machine>,
    ) -> anyhow::Result<Machine> {
        let machine = match &self.machine {
            Some(path) => {
                let mut machine = read_named(path)?;
                self.gpus.keep_in(&mut machine)?;
                machine
            }
            None => {
                #[cfg(gpu)]
                crate::preload::restart_without_preload()?;
                with_progress_bar(measure)?
            }
        };
        if let Some(save) = self.saved(output) {
            save.write(&(serde_json::to_string_pretty(&machine.saved())? + "\n"))?;
        }
        Ok(machine)
    }

    pub fn probe(&self, plan: Plan, progress: Progress<'_>) -> anyhow::Result<Machine> {
        let (gpus, loads_busy) = (&self.gpus.here()?, self.load_busy);
        Ok(probe(&Probe { gpus, plan, loads_busy, root: Path::new("/"), progress })?)
    }
}

fn with_progress_bar<T>(work: impl FnOnce(Progress<'_>) -> anyhow::Result<T>) -> anyhow::Result<T> {
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template("{bar:30} {msg}")?);
    let result = work(&|done, total, case| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
        bar.set_message(case.to_owned());
    });
    bar.finish_and_clear();
    result
}

/// Like [`read`], with the file's name in the error.
pub fn read_named(path: &Path) -> anyhow::Result<Machine> {
    read(path).with_context(|| format!("cannot read {path:?}"))
}

pub fn read(path: &Path) -> Result<Machine, busway_import::Error> {
    busway_import::read_machine(open(path)?)
}

pub fn open(path: &Path) -> io::Result<Box<dyn BufRead>> {
    Ok(if path == Path::new(STANDARD_STREAM) {
        Box::new(io::stdin().lock())
    } else {
        Box::new(BufReader::new(File::open(path)?))
    })
}
