//! The `busway` command: arguments and wiring.

#[cfg(gpu)]
mod child;
mod commands;
mod exit;
mod gpus;
mod output;
#[cfg(gpu)]
mod preload;
mod report_output;
mod source;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Speeds up and explains CUDA copies between host and GPU: host-to-device (H2D) and device-to-host
/// (D2H).
#[derive(Parser)]
#[command(name = "busway", version)]
enum Command {
    /// Speed up a program's host-to-device (H2D) and device-to-host (D2H) copies, without changing it
    Run(commands::run::Run),
    /// Print the LD_PRELOAD setting that does what `run` does, for a container, a service or a notebook
    Env(commands::env::Env),
    /// Profile a CUDA program, and explain where it waits, down to the source line
    Record(commands::record::Record),
    Check(commands::check::Check),
    Bench(commands::bench::Bench),
    Fit(commands::fit::Fit),
    Report(commands::report::Report),
    Compare(commands::compare::Compare),
    /// Show each GPU's PCIe throughput, H2D and D2H, in one line for each interval
    Watch(commands::watch::Watch),
    Demo(commands::demo::Demo),
    Completions(commands::completions::Completions),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(run) => run.execute(),
        Command::Env(env) => env.execute(),
        Command::Record(record) => record.execute(),
        Command::Check(check) => check.execute(),
        Command::Bench(bench) => bench.execute(),
        Command::Fit(fit) => fit.execute(),
        Command::Report(report) => report.execute(),
        Command::Compare(compare) => compare.execute(),
        Command::Watch(watch) => watch.execute(),
        Command::Demo(demo) => demo.execute(),
        Command::Completions(completions) => completions.execute(Command::command()),
    };
    result.unwrap_or_else(|error| {
        let advice = match error.downcast_ref() {
            Some(busway_probe::Error::UnsupportedPlatform) => {
                ". Here, use `report`, `compare`, `fit`, or `check` with --machine or --rate"
            }
            _ => "",
        };
        output::notice(format_args!("{error:#}{advice}"));
        exit::status_for(&error)
    })
}
