//! A kernel, L2 and the two memories, with arrows as thick as their share of a memory's bandwidth.

use maud::{Markup, html};

use crate::document::{Flow, MemoryChart};

/// The left and right edges of the kernel, L2 and the memories.
const COLUMNS: [[f64; 2]; 3] = [[1.0, 171.0], [345.0, 437.0], [611.0, 799.0]];
/// The height of each memory's box. `GAP` is the space between the two.
const HEIGHT: f64 = 116.0;
const GAP: f64 = 16.0;
const TOTAL_HEIGHT: f64 = 2.0 * HEIGHT + GAP;
const MAX_THICKNESS: f64 = 16.0;
/// From this share, an arrow is coloured as a limit.
const FULL: f64 = 0.6;

fn part(column: usize, top: f64, height: f64, name: &str, note: &str) -> Markup {
    let [left, right] = COLUMNS[column];
    let (x, y) = ((left + right) / 2.0, top + height / 2.0);
    html! {
        rect x=(left) y=(top) width=(right - left) height=(height) rx="6" {}
        text.name x=(x) y=(y - 2.0) { (name) }
        text x=(x) y=(y + 17.0) { (note) }
    }
}

fn arrow([tail, tip]: [f64; 2], y: f64, verb: &str, flow: &Flow) -> Markup {
    let share = flow.share.unwrap_or(0.0).clamp(0.0, 1.0);
    let (half, neck) =
        (1.0 + share * (MAX_THICKNESS / 2.0 - 1.0), tip + 12.0f64.copysign(tail - tip));
    let upper = [(tail, half), (neck, half), (neck, half + 4.0), (tip, 0.0)];
    let outline = upper
        .iter()
        .map(|&(x, rise)| (x, y - rise))
        .chain(upper.iter().rev().map(|&(x, fall)| (x, y + fall)));
    let points: Vec<_> = outline.map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    html! {
        polygon.flow.full[share >= FULL].unused[flow.share == Some(0.0)] points=(points.join(" ")) {}
        text x=((tail + tip) / 2.0) y=(y - 15.0) { (verb) " " (flow.label) }
    }
}

/// Draws the arrows between a column and the next.
fn arrows(column: usize, top: f64, [loads, stores]: &[Flow; 2]) -> Markup {
    let (near, far) = (COLUMNS[column][1] + 4.0, COLUMNS[column + 1][0] - 4.0);
    html! {
        (arrow([far, near], top + 0.32 * HEIGHT, "loads", loads))
        (arrow([near, far], top + 0.80 * HEIGHT, "stores", stores))
    }
}

pub fn draw(chart: &MemoryChart) -> Markup {
    html! { figure.memories {
        figcaption { (chart.title) }
        svg viewBox={ "0 -4 800 " (TOTAL_HEIGHT + 8.0) } role="img" aria-label=(chart.title) {
            (part(0, 0.0, TOTAL_HEIGHT, "Kernel", &chart.kernel_note))
            (part(1, 0.0, TOTAL_HEIGHT, "L2", &chart.cache_note))
            @for (memory, top) in chart.memories.iter().zip([0.0, HEIGHT + GAP]) {
                (part(2, top, HEIGHT, memory.name, &memory.note))
                (arrows(0, top, &memory.requested))
                (arrows(1, top, &memory.served))
            }
        }
    } }
}
