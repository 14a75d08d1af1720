//! 2D and 3D copies. Workers pack the host's rows into the ring, and pitched DMAs move them from there.

mod admission;
mod blocks;
mod rows;

pub use admission::{admit, len_of};
pub use rows::Rows;
