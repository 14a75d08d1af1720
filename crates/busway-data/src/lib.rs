//! busway's units, statistics and results: plain data, which never touches a GPU.

#![forbid(unsafe_code)]

pub mod round_trip;
pub mod run_summary;
pub mod stats;
mod units;

pub use units::{Bytes, Count, Nanos, Rate};
