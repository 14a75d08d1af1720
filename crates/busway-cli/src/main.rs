//! The `busway` command: arguments and wiring.

mod child;
mod commands;
mod exit;
mod output;
mod preload;

use std::process::ExitCode;

use clap::Parser;

/// Finds out why a GPU waits for data, and makes it stop.
#[derive(Parser)]
#[command(name = "busway", version)]
enum Command {
    Run(commands::run::Run),
    Env(commands::env::Env),
    Demo(commands::demo::Demo),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(run) => run.execute(),
        Command::Env(env) => env.execute(),
        Command::Demo(demo) => demo.execute(),
    };
    result.unwrap_or_else(|error| {
        output::notice(format_args!("{error:#}"));
        exit::status_for(&error)
    })
}
