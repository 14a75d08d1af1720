//! Stands in for the commands that need a GPU, on the platforms where busway cannot use one.

use std::{ffi::OsString, process::ExitCode};

use clap::Args;

#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct Unsupported {
    /// Any arguments are accepted, so that the user hears of the platform and not of a flag.
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl Unsupported {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        Err(busway_probe::Error::UnsupportedPlatform.into())
    }
}

pub mod env {
    pub use super::Unsupported as Env;
}

pub mod record {
    pub use super::Unsupported as Record;
}

pub mod run {
    pub use super::Unsupported as Run;
}

pub mod watch {
    pub use super::Unsupported as Watch;
}
