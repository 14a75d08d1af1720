//! `busway demo`.

use std::{io, process::ExitCode};

use anyhow::ensure;
use busway_analysis::{
    check::{Check, check},
    figure::{Figure, Memory},
    report::{Report, report},
};
use busway_data::{Rate, round_trip::RoundTrip};
use busway_files::Inputs;
use busway_render::{Document, Render, ToJson, to_text};
use clap::Args;
use serde::Serialize;

use crate::output::{Output, notice};

/// The H2D throughput from pinned memory that was measured on the recorded machine.
const RECORDED_RATE: Rate = Rate(51.9);

/// Time H2D and D2H copies with cudaMemcpy and with busway. With no GPU, explain two recordings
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
enum Outcome<C = Box<Check>, R = Box<Report>> {
    RoundTrip(RoundTrip),
    #[serde(untagged)]
    Recorded {
        no_gpu: String,
        check: C,
        report: R,
    },
}

/// Analyses two recordings from an H200: its PCIe link, and a PyTorch program's copies.
fn recorded(no_gpu: String) -> anyhow::Result<Outcome> {
    let machine = busway_import::read_machine(&include_bytes!("../../recordings/h200.json")[..])?;
    let traces = busway_import::trace::read_stream(
        &include_bytes!("../../recordings/round_trip.json.gz")[..],
    )?;
    let figure = Figure { rate: RECORDED_RATE, bytes: None, memory: Some(Memory::Pinned) };
    Ok(Outcome::Recorded {
        no_gpu,
        check: check(&machine, Some(figure)).into(),
        report: report("round_trip.json.gz", &traces[0], Some(RECORDED_RATE), &[]).into(),
    })
}

impl Demo {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        #[cfg(gpu)]
        crate::preload::restart_without_preload()?;
        self.output.check(&Inputs::default(), None)?;
        let outcome = match busway_probe::gpu_count() {
            Err(error) if self.gpu.is_none() => recorded(error.to_string())?,
            count => {
                let (count, index) = (count?, self.gpu.unwrap_or(0));
                ensure!(
                    index < count,
                    "there is no GPU {index}. Give --gpu a number below {count}"
                );
                notice("timing round trips; this takes a few seconds");
                Outcome::RoundTrip(busway_probe::round_trip(index)?)
            }
        };
        self.output.write(&outcome, |_| to_text(&outcome.document()), io::stdout())?;
        Ok(ExitCode::SUCCESS)
    }
}

impl ToJson for Outcome {
    fn to_json(&self) -> impl Serialize {
        match self {
            Self::RoundTrip(trip) => Outcome::RoundTrip(trip.clone()),
            Self::Recorded { no_gpu, check, report } => Outcome::Recorded {
                no_gpu: no_gpu.clone(),
                check: check.to_json(),
                report: report.to_json(),
            },
        }
    }
}

impl Render for Outcome {
    fn document(&self) -> Document {
        match self {
            Self::RoundTrip(trip) => trip.document(),
            Self::Recorded { no_gpu, check, report } => {
                let mut document = Document::default();
                document.sentence(format!("There is no GPU to measure: {no_gpu}."));
                document
                    .sentence("So here are two recordings from an NVIDIA H200, analysed just now.");
                document.heading("busway check, on a recorded link");
                document.0.extend(check.document().0);
                document.heading("busway report, on a recorded PyTorch program");
                document.0.extend(report.document().0);
                document
            }
        }
    }
}
