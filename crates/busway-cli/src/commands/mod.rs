//! A file for each command.

pub mod bench;
pub mod check;
pub mod compare;
pub mod completions;
pub mod demo;
#[cfg(gpu)]
pub mod env;
mod experiments;
pub mod fit;
#[cfg(gpu)]
pub mod record;
pub mod report;
#[cfg(gpu)]
pub mod run;
#[cfg(gpu)]
pub mod watch;

#[cfg(not(gpu))]
mod unsupported;
#[cfg(not(gpu))]
pub use unsupported::{env, record, run, watch};
