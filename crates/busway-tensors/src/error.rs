//! What can be wrong with a tensor or a file of weights.

use std::{io, path::PathBuf};

use crate::Dtype;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A shape, strides or a buffer's size do not fit each other.
    #[error("{0}")]
    Layout(String),
    #[error("busway cannot turn {from} into {to}. Convert it with your framework")]
    Conversion { from: Dtype, to: Dtype },
    #[error("cannot read {path:?}: {source}")]
    Io { path: PathBuf, source: io::Error },
    /// A file is not what it should be.
    #[error("cannot load {path:?}: {reason}")]
    Corrupt { path: PathBuf, reason: String },
}
