//! The host's stacks, each as wide as the GPU's idle time under it.

use busway_analysis::report::IdleFrame;
use maud::{Markup, html};

use crate::format::{time, truncated};

const MAX_NAME: usize = 120;

pub fn draw(frames: &[IdleFrame]) -> Markup {
    let whole = frames.iter().map(|frame| frame.offset_ns + frame.idle_ns).max().unwrap_or(1);
    let rows = frames.iter().map(|frame| frame.depth + 1).max().unwrap_or(0);
    let share = |part: i64| 100.0 * part as f64 / whole as f64;
    html! { figure {
        figcaption {
            "Each frame is under its caller, and as wide as the GPU's idle time in it."
            span.key.line0 { "your code" }
        }
        .flames style={ "--rows:" (rows) } { @for frame in frames {
            @let name = truncated(&frame.name, MAX_NAME);
            // A narrow box has room only for the function, and not for its file.
            @let function = name.rsplit_once("): ").map_or(&*name, |parts| parts.1);
            @let place = format!("--row:{};left:{:.2}%;width:{:.2}%", frame.depth, share(frame.offset_ns), share(frame.idle_ns));
            div.users[frame.is_users] style=(place) title={ (name) ": " (time(frame.idle_ns)) } { (function) }
        } }
    } }
}
