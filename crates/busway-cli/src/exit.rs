//! Exit statuses, which mean the same in every command.

use std::process::ExitCode;

pub const GATE_FAILED: u8 = 1;
pub const BAD_INPUT: u8 = 2;
pub const NO_GPU: u8 = 3;

pub fn status_for(error: &anyhow::Error) -> ExitCode {
    ExitCode::from(if error.is::<busway_probe::Error>() { NO_GPU } else { BAD_INPUT })
}
