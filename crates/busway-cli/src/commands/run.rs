//! `busway run`.

use std::{
    ffi::OsString,
    io,
    process::{Command, ExitCode},
};

use anyhow::Context;
use busway_inject::stats::{self, RunStats, SharedStats};
use busway_render::{Render, to_text};
use clap::Args;

use crate::{
    child::{SignalForwarder, cannot_start},
    exit,
    gpus::missing_gpu,
    output::{Output, notice},
    preload::Preload,
};

#[derive(Args)]
#[command(override_usage = "busway run [OPTIONS] -- COMMAND...")]
pub struct Run {
    /// Print no summary
    #[arg(short, long)]
    quiet: bool,
    /// Compare every copy that busway makes with its source (slow)
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    output: Output,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        self.output.check_against(&self.command, None)?;
        let mut forwarder = SignalForwarder::new();
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);

        let stats = self.preload_into(&mut command);
        let no_gpu = missing_gpu();
        if let Err(error) = &stats {
            notice(format_args!("{error:#}. Running the command without busway."));
        } else if let Some(error) = no_gpu.as_ref().filter(|_| self.prints_text()) {
            notice(format_args!("no GPU to speed up: {error}. Running the command anyway."));
        }

        let child = match forwarder.start(&mut command) {
            Ok(child) => child,
            Err(error) => return Ok(cannot_start(&self.command[0], &error)),
        };
        // `-o` may name stdout.
        let status = forwarder.wait(child, self.output.file().is_some())?;
        let has_differences = stats.is_ok_and(|stats| self.report(stats.get(), no_gpu));
        forwarder.repeat_interrupt(status);
        Ok(if status == 0 && has_differences { exit::GATE_FAILED } else { status }.into())
    }

    /// Writes the summary where one is wanted, and says whether verification found a difference.
    fn report(&self, stats: &RunStats, no_gpu: Option<busway_cuda::Error>) -> bool {
        let mut summary = stats.summary();
        let has_differences = summary.verification.is_some_and(|check| check.different.0 > 0);
        let was_reported = no_gpu.is_some() && summary.cuda_processes.0 == 0 && self.prints_text();
        summary.cuda_error = summary.cuda_error.or(no_gpu.map(|error| error.to_string()));
        if self.output.file().is_some() || has_differences || !(self.quiet || was_reported) {
            // The command's status matters more than our summary.
            self.output
                .write(&summary, |_| to_text(&summary.document()), io::stderr())
                .unwrap_or_else(|error| notice(format_args!("{error:#}")));
        }
        if has_differences && !self.output.goes_to_stderr() {
            notice("--verify found copies that differ from their source. The summary counts them.");
        }
        has_differences
    }

    fn prints_text(&self) -> bool {
        !self.quiet && self.output.can_print_notices()
    }

    fn preload_into(&self, command: &mut Command) -> anyhow::Result<SharedStats> {
        let preload = Preload::cached()?;
        let stats =
            SharedStats::create(self.verify).context("cannot share counters with the command")?;
        preload.load_into(command);
        command.env(stats::VARIABLE, stats.address());
        Ok(stats)
    }
}
