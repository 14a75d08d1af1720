//! Reads host arrays in the order and the dtype that the GPU is to get.

mod convert;
mod gather;
mod source;

pub use source::Source;
