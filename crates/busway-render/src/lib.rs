//! Results into [`Document`]s, and documents into text.

#![forbid(unsafe_code)]

mod document;
mod round_trip;
mod run_summary;
mod text;

pub use document::{Block, Document, Render};
pub use text::{printable, to_text};
