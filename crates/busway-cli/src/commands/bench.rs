//! `busway bench`.

use std::{collections::BTreeSet, io, process::ExitCode};

use anyhow::{bail, ensure};
use busway_analysis::{bench::bench, experiments::analyse};
use busway_data::{Bytes, cases, machine::Machine, measurement::Cause};
use busway_probe::{Experiment, Plan, Sizes};
use busway_render::{Document, figures_to_csv, to_csv, to_text};
use clap::{Args, ValueEnum};
use serde_json::json;

use super::experiments::Options;
use crate::{
    exit,
    output::{Format, Formats, Output, notice, render_as},
    source::MachineSource,
};

/// Measure PCIe bandwidth and latency, and what copies cost in real workloads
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
    source: MachineSource,
    #[command(flatten)]
    output: Output<Self>,
    #[command(flatten)]
    options: Options,
}

impl Formats for Bench {
    const ALL: &[Format] = &[Format::Text, Format::Json, Format::Html, Format::Csv];
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Suite {
    /// Throughput of cudaMemcpy and its alternatives, host-to-device (H2D) and D2H, at every size
    Link,
    /// Matrix multiplication including its copies, for each kind of memory and on the CPU
    Matmul,
    /// The gain from preparing and copying the next batch while the GPU computes
    Overlap,
    /// How much times vary, with and without pinning to cores
    Jitter,
    /// A model on Ollama or llama-server, with --model
    Llm,
    /// All of these, and the advice that follows
    All,
}

impl Suite {
    fn includes(self, other: Self) -> bool {
        self == other || self == Self::All
    }

    /// Returns the suite that a case belongs to.
    fn of(case: &str) -> Self {
        let first = case.split('/').next().unwrap_or_default();
        Self::from_str(if first == "sum" { "matmul" } else { first }, false)
            .ok()
            .filter(|&suite| suite != Self::All)
            .unwrap_or(Self::Link)
    }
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
        self.check_options()?;
        self.source.check(&self.output)?;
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
        let plan = match self.suite {
            Suite::Link | Suite::All => Plan {
                cases: chosen.iter().map(|case| case.0).collect(),
                sizes: self.size.map_or(Sizes::Sweep, Sizes::One),
            },
            // These give the roofline's two limits: PCIe bandwidth and device memory bandwidth.
            Suite::Matmul => {
                Plan { cases: vec![cases::UP_PINNED, cases::DEVICE_READ], sizes: Sizes::Quick }
            }
            _ => Plan::passive(),
        };
        let mut machine = self.measure(plan)?;
        machine.measurements.retain(|measurement| is_chosen(&measurement.key.case));
        machine.failures.retain(|failure| match Suite::of(&failure.key.case) {
            Suite::Link => self.suite.includes(Suite::Link) && is_chosen(&failure.key.case),
            suite => self.suite.includes(suite),
        });

        let has_results = self.write(&mut machine)?;
        let wrong = machine.failures.iter().filter(|failure| failure.cause == Cause::WrongBytes);
        let (status, summary, failures) = match Vec::from_iter(wrong) {
            wrong if !wrong.is_empty() => (exit::GATE_FAILED, "verification failed", wrong),
            _ if has_results || self.source.machine.is_some() => return Ok(ExitCode::SUCCESS),
            _ => (exit::NO_GPU, "nothing could be measured", machine.failures.iter().collect()),
        };
        let reasons = BTreeSet::from_iter(failures.iter().map(|failure| failure.reason.as_str()));
        notice(format_args!("{summary}: {}", Vec::from_iter(reasons).join("; ")));
        Ok(status.into())
    }

    fn check_options(&self) -> anyhow::Result<()> {
        let is_for_link =
            !self.only.is_empty() || !self.skip.is_empty() || self.size.is_some() || self.list;
        for (is_given, options, suite, name) in [
            (is_for_link, "--only, --skip, --size and --list are", Suite::Link, "link"),
            (!self.options.matrix.is_empty(), "--matrix is", Suite::Matmul, "matmul"),
            (self.options.model.is_some(), "--model is", Suite::Llm, "llm"),
        ] {
            ensure!(
                !is_given || self.suite.includes(suite),
                "{options} for `busway bench {name}` and `all`"
            );
        }
        let lacks_model = self.suite == Suite::Llm
            && self.options.model.is_none()
            && self.source.machine.is_none();
        ensure!(!lacks_model, "give --model NAME, such as one from `ollama list`");
        Ok(())
    }

    fn measure(&self, plan: Plan) -> anyhow::Result<Machine> {
        self.source.get(&self.output, |progress| {
            if self.suite == Suite::All {
                // A missing GPU should be reported before minutes are spent on a model.
                self.source.probe(Plan::passive(), progress)?;
            }
            let mut of_llm = self.options.run_llm(progress)?;
            if self.suite == Suite::Llm {
                return Ok(of_llm);
            }
            let mut machine = self.source.probe(plan, progress)?;
            let all = [
                (Suite::Matmul, Experiment::Matmul),
                (Suite::Overlap, Experiment::Overlap),
                (Suite::Jitter, Experiment::Jitter),
            ];
            let chosen: Vec<_> =
                all.iter().filter(|each| self.suite.includes(each.0)).map(|each| each.1).collect();
            if !chosen.is_empty() {
                self.options.run_on_gpu(&chosen, self.source.load_busy, progress, &mut machine);
            }
            machine.experiments.llm = of_llm.experiments.llm;
            machine.failures.append(&mut of_llm.failures);
            Ok(machine)
        })
    }

    /// Returns whether anything was measured.
    fn write(&self, machine: &mut Machine) -> anyhow::Result<bool> {
        let name = self.suite.to_possible_value().unwrap_or_default();
        let title = format!("busway bench {}", name.get_name());
        if self.suite == Suite::Link {
            let result = bench(machine);
            let other = |format| {
                if format == Format::Csv {
                    to_csv(&result)
                } else {
                    render_as(&result, format, &title)
                }
            };
            return self
                .output
                .write(&result, other, io::stdout())
                .map(|()| !result.results.is_empty());
        }
        // A saved machine may hold more than was asked for.
        let (found, shows) = (&mut machine.experiments, |suite| self.suite.includes(suite));
        found.products.retain(|_| shows(Suite::Matmul));
        found.overlap.retain(|_| shows(Suite::Overlap));
        found.jitter.take_if(|_| !shows(Suite::Jitter));
        found.llm.take_if(|_| !shows(Suite::Llm));
        let has_results = !found.products.is_empty()
            || !found.overlap.is_empty()
            || found.jitter.is_some()
            || found.llm.is_some();
        let result = analyse(machine, self.suite == Suite::All && !machine.gpus.is_empty());
        let other = |format| {
            if format == Format::Csv {
                figures_to_csv(&result)
            } else {
                render_as(&result, format, &title)
            }
        };
        self.output.write(&result, other, io::stdout()).map(|()| has_results)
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
