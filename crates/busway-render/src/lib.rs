//! All of busway's wording. Results become [`Document`]s, which become text or HTML. JSON, CSV and
//! metrics are written directly.

#![forbid(unsafe_code)]

mod bench;
mod check;
mod compare;
mod csv;
mod document;
mod experiments;
mod fit;
mod format;
mod html;
mod json;
mod message;
mod placement;
pub mod report;
mod round_trip;
mod run_summary;
mod text;
pub mod trace_report;
pub mod traffic;

pub use crate::csv::{figures_to_csv, to_csv};
pub use check::to_prometheus;
pub use document::{Block, Document, Render};
pub use html::to_html;
pub use json::{ToJson, versioned};
pub use message::Describe;
pub use text::{printable, to_text};

/// Whether a file's text starts as a result in JSON, HTML or Perfetto's format does.
pub fn is_result(text: &str) -> bool {
    let is_json =
        text.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with("\"schema\":"));
    let is_page = text.starts_with(maud::DOCTYPE.0) && text.contains("<title>busway ");
    is_json || is_page || report::is_export(text)
}
