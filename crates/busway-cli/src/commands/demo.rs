//! `busway demo`.

use std::{io, process::ExitCode};

use anyhow::ensure;
use busway_cuda::Device;
use busway_data::round_trip::RoundTrip;
use busway_render::{Document, Render, to_text};
use clap::Args;
use serde::Serialize;

use crate::{
    output::{Output, notice},
    preload,
};

/// Time a round trip to the GPU, plain and through busway
#[derive(Args)]
pub struct Demo {
    /// The GPU to use, numbered as CUDA_VISIBLE_DEVICES lists them [default: 0]
    #[arg(long, value_name = "INDEX")]
    gpu: Option<usize>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    RoundTrip(RoundTrip),
    NoGpu(String),
}

impl Demo {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        preload::escape()?;
        self.output.check([])?;
        let outcome = match Device::count() {
            Err(error) if self.gpu.is_none() => Outcome::NoGpu(error.to_string()),
            count => {
                let (count, index) = (count?, self.gpu.unwrap_or(0));
                ensure!(
                    index < count,
                    "there is no GPU {index}. Give --gpu a number below {count}"
                );
                notice("timing round trips; this takes a few seconds");
                Outcome::RoundTrip(busway_probe::round_trip(Device::get(index)?)?)
            }
        };
        self.output.write(&outcome, |_| to_text(&outcome.document()), io::stdout())?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Render for Outcome {
    fn document(&self) -> Document {
        match self {
            Self::RoundTrip(trip) => trip.document(),
            Self::NoGpu(cause) => {
                let mut document = Document::default();
                document.sentence(format!("There is no GPU to measure: {cause}."));
                document.sentence(
                    "With one, this times a round trip to the GPU, plain and through busway.",
                );
                document
            }
        }
    }
}
