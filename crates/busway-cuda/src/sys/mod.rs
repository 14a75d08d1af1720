//! The raw driver API. Each function is a field of [`Api`], and `None` where the driver lacks it.

#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals, clippy::all)]
#[allow(clippy::undocumented_unsafe_blocks)]
mod generated;

pub use generated::*;
