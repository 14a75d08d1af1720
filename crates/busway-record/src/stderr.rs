//! Warnings on the recorded program's stderr.

use std::io::{self, Write};

/// Prints immediately, so that the user can stop a long job. Unlike `eprintln!`, this does not panic
/// if stderr is closed.
pub fn warn(message: &str) {
    let _ = io::stderr().write_all(format!("busway: {message}\n").as_bytes());
}
