//! Results into [`Document`]s, and documents into text and HTML. CSV and metrics are written directly.

#![forbid(unsafe_code)]

mod bench;
mod check;
mod compare;
mod csv;
mod document;
mod experiments;
mod fit;
mod html;
mod json;
mod prometheus;
pub mod report;
mod round_trip;
mod run_summary;
mod text;
pub mod trace_report;
pub mod traffic;

pub use crate::csv::{figures_to_csv, to_csv};
pub use document::{Block, Document, Render};
pub use html::to_html;
pub use json::versioned;
pub use prometheus::to_prometheus;
pub use text::{printable, to_text};

/// Whether a file's text starts as a result in JSON, HTML or Perfetto's format does.
pub fn is_result(text: &str) -> bool {
    let is_json =
        text.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with("\"schema\":"));
    let is_page = text.starts_with(maud::DOCTYPE.0) && text.contains("<title>busway ");
    is_json || is_page || report::is_export(text)
}

/// Such as `1 GPU` or `8 GPUs`.
fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", busway_data::Count(count as u64), if count == 1 { "" } else { "s" })
}

fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
