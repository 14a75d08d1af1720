//! The suites of `busway bench` that time real work.

use std::time::Duration;

use anyhow::ensure;
use busway_data::{Nanos, experiments::Experiments, machine::Machine};
use busway_llm::BenchOptions;
use busway_probe::{Experiment, ExperimentPlan, Progress, experiment};
use clap::Args;

const SIZES: [usize; 7] = [128, 256, 512, 1024, 2048, 4096, 8192];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Args)]
#[command(next_help_heading = "Options of matmul and llm")]
pub struct Options {
    /// The matrices' rows, such as 1024,4096 [default: 128 to 8192]
    #[arg(long, value_name = "ROWS", value_delimiter = ',', value_parser = parse_rows, conflicts_with = "machine")]
    pub matrix: Vec<usize>,
    /// The model to time. Without it, no server is touched
    #[arg(long, value_name = "NAME", conflicts_with = "machine")]
    pub model: Option<String>,
    /// Ollama's or llama-server's address [default: OLLAMA_HOST, or localhost's 11434 and then 8080]
    #[arg(long, value_name = "URL", requires = "model")]
    server: Option<String>,
    /// Have Ollama put these numbers of layers on the GPU [default: five, from none to all]
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', value_parser = |text: &str| text.trim().parse::<u32>(), requires = "model")]
    gpu_layers: Vec<u32>,
    /// How long to wait for each of the server's answers [default: 5min]
    #[arg(long, value_name = "TIME", requires = "model")]
    timeout: Option<Nanos>,
}

fn parse_rows(text: &str) -> anyhow::Result<usize> {
    let (rows, columns) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
    let size = rows.trim().trim_end_matches('²').parse().unwrap_or(0);
    let is_valid = (64..=16_384).contains(&size) && size % 8 == 0 && rows.trim() == columns.trim();
    ensure!(
        is_valid,
        "a matrix is square, and its rows are a multiple of 8 from 64 to 16384, with no separator"
    );
    Ok(size)
}

impl Options {
    /// This runs before the GPU experiments, so that a missing server is reported at once.
    pub fn run_llm(&self, progress: Progress<'_>) -> anyhow::Result<Machine> {
        let Some(model) = self.model.as_deref().map(str::trim) else {
            return Ok(Machine::default());
        };
        ensure!(!model.is_empty(), "--model is empty. Give a name, such as one from `ollama list`");
        let timeout = self.timeout.map_or(DEFAULT_TIMEOUT, |time| Duration::from_nanos(time.0));
        let options = BenchOptions {
            model,
            server: self.server.as_deref(),
            gpu_layers: &self.gpu_layers,
            timeout,
            progress,
        };
        let (llm, failures) = busway_llm::bench(&options)?;
        Ok(Machine {
            experiments: Experiments { llm: Some(llm), ..Experiments::default() },
            failures,
            ..Machine::default()
        })
    }

    pub fn run_on_gpu(
        &self,
        chosen: &[Experiment],
        loads_busy: bool,
        progress: Progress<'_>,
        machine: &mut Machine,
    ) {
        let mut sizes = if self.matrix.is_empty() { SIZES.to_vec() } else { self.matrix.clone() };
        sizes.sort_unstable();
        sizes.dedup();
        experiment(&ExperimentPlan { chosen, sizes: &sizes, loads_busy, progress }, machine);
    }
}
