//! Figures and lists as text.

use busway_data::{Count, Nanos, stats::Timing, trace::Direction};

/// Formats a share as `87%`.
pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

pub fn time(nanoseconds: i64) -> String {
    Nanos::clamped(nanoseconds).to_string()
}

pub fn with_spread(figure: impl std::fmt::Display, timing: Timing) -> String {
    format!("{figure} ±{:2.0}%", 100.0 * timing.spread)
}

pub fn timed(timing: Timing) -> String {
    with_spread(timing.median, timing)
}

/// Formats a count as `1 GPU` or `8 GPUs`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", Count(count as u64), if count == 1 { "" } else { "s" })
}

pub fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn joined(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(separator)
}

/// Cuts a name after `max_chars` characters, and marks the cut.
pub fn truncated(name: &str, max_chars: usize) -> String {
    let short: String = name.chars().take(max_chars).collect();
    if short.len() < name.len() { short + "…" } else { short }
}

/// Names the copies between host and device in one direction.
pub fn copies_in(direction: Direction) -> &'static str {
    if direction == Direction::HostToDevice {
        "host-to-device (H2D) copies"
    } else {
        "device-to-host (D2H) copies"
    }
}

pub fn times_as_fast(before: i64, after: i64) -> String {
    match before as f64 / after.max(1) as f64 {
        1e4.. => "over 10,000×".to_owned(),
        ratio => format!("{ratio:.2}×"),
    }
}

pub fn range(least: String, most: String) -> String {
    if least == most { least } else { format!("{least} to {most}") }
}
