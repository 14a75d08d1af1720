//! Lossless compression of arrays, so that an upload sends fewer bytes over PCIe.

mod array;
mod block;
mod chunk;
mod code;
mod plane;
mod unpacker;

pub use array::Packed;
pub use unpacker::Unpacker;
