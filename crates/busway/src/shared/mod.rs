//! Lets the Python module use the preloaded library's engine, so that a process under `busway run`
//! has one thread pool and one budget of pinned memory.

mod client;
mod interface;
mod server;

pub use crate::staging::StagedCopy;
pub(crate) use client::{Pool, Preloaded};
pub use interface::{Interface, RawBatch, RawCopy, RawLoop};
