//! Reads language models' headers, and measures them on the user's Ollama or llama-server.

#![forbid(unsafe_code)]

mod bench;
mod error;
mod http;
mod llama_server;
pub mod models;
mod ollama;
mod server;

pub use bench::{BenchOptions, bench};
pub use error::Error;
