//! Why a model could not be read or measured.

use busway_data::Nanos;

/// A message names the server's address, without any password in it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not a server address. Write it as localhost:11434, or as a URL")]
    Address(String),
    #[error("nothing answers at {0} ({1}). Start `ollama serve` or llama-server, or give --server")]
    Unreachable(String, String),
    #[error("{0} did not answer within {1}. Raise --timeout, or try a smaller model")]
    Timeout(String, Nanos),
    #[error("{address} answered with status {status}: {message}")]
    Refused { address: String, status: u16, message: String },
    #[error("{0} closed the connection ({1}). See the server's log")]
    Disconnected(String, String),
    #[error("{0} does not answer as Ollama or llama-server would ({1}). Check --server")]
    UnexpectedResponse(String, String),
    /// The model or an option does not suit the server or the file.
    #[error("{0}")]
    InvalidRequest(String),
}

pub type Result<T> = std::result::Result<T, Error>;

pub fn unreadable_model(source: impl std::fmt::Debug, reason: impl std::fmt::Display) -> Error {
    Error::InvalidRequest(format!("cannot read {source:?}: {reason}"))
}
