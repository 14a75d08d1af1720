//! `busway watch`.

use std::{fs::File, io, process::ExitCode, time::Duration};

use anyhow::ensure;
use busway_data::Nanos;
use busway_files::Inputs;
use busway_render::traffic;
use clap::Args;

use crate::{
    gpus::Gpus,
    output::{self, Format, Output},
};

/// NVML's own samples take 20 ms each way.
const SHORTEST: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct Watch {
    /// The time that each line covers
    #[arg(long, value_name = "TIME", default_value = "1s")]
    interval: Nanos,
    /// Stop after this many intervals [default: never]
    #[arg(long)]
    count: Option<u64>,
    #[command(flatten)]
    gpus: Gpus,
    #[command(flatten)]
    output: Output,
}

impl Watch {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let interval = Duration::from_nanos(self.interval.0);
        ensure!(
            interval >= SHORTEST,
            "an interval of {} is too short. Give 50ms or more",
            self.interval
        );
        self.output.check(&Inputs::default(), None)?;
        let watch = busway_probe::Watch::new(&self.gpus.here()?)?;
        let mut file = None;
        let is_json = self.output.format() == Format::Json;
        let mut lines = if is_json { String::new() } else { traffic::header() };
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            for gpu in watch.next(interval)? {
                lines += &if is_json {
                    serde_json::to_string(&busway_render::versioned(&gpu))? + "\n"
                } else {
                    traffic::line(&gpu)
                };
            }
            if !self.write(&std::mem::take(&mut lines), &mut file)? {
                break;
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    /// The first lines replace the old file, and the rest follow as they come. Returns false if the
    /// reader has gone.
    fn write(&self, lines: &str, opened: &mut Option<File>) -> anyhow::Result<bool> {
        match (&mut *opened, self.output.result_path()) {
            (Some(file), _) => output::write_to(file, lines),
            (None, Some(path)) => {
                *opened = path.write(lines)?;
                Ok(opened.is_some())
            }
            (None, None) => output::write_to(io::stdout(), lines),
        }
    }
}
