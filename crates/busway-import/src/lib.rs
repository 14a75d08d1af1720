//! Reads saved machines and other tools' output into busway's data, a file for each format.

#![forbid(unsafe_code)]

mod dump;
mod error;
mod head;
mod kernel_log;
mod lspci;
mod machines;
mod nvidia_smi;
mod saved;
pub mod trace;

pub use error::{Error, MAX_BYTES};
pub use head::Head;
pub use machines::{read_machine, read_machines};
