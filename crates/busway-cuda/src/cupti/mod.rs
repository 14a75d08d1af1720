//! CUPTI, NVIDIA's library for tracing and profiling, loaded at run time.
//!
//! The bindings are those of version 13.0. Records grow between versions, so read their leading
//! fields through a pointer, and never a whole record.

#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod generated;
#[macro_use]
mod library;
mod metrics;
mod ranges;

pub use generated::*;
pub use library::Error;
pub use metrics::{Chip, Metrics};
pub use ranges::RangeProfiler;
