//! The output of `busway compare`, for two machines and for many.

mod explanation;
mod fleet;
mod pair;
