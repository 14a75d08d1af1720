//! Rate against size as SVG, coloured by the page's theme.

use busway_data::{Bytes, Rate};
use maud::{Markup, html};

use crate::document::Chart;

const LEFT: f64 = 36.0;
const RIGHT: f64 = 450.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 250.0;

/// The round step that divides `top` into about five.
fn step_for(top: f64) -> f64 {
    let power = 10f64.powf((top / 6.0).log10().floor());
    [1.0, 2.0, 5.0]
        .into_iter()
        .map(|factor| factor * power)
        .find(|step| top / step <= 7.0)
        .unwrap_or(10.0 * power)
}

pub fn draw(chart: &Chart) -> Markup {
    let points = || chart.lines.iter().flat_map(|line| &line.1);
    let bits = |size: Bytes| (size.0.max(1) as f64).log2();
    let (least, most) = points()
        .map(|point| bits(point.0))
        .fold((64.0f64, 0.0f64), |(least, most), bits| (least.min(bits), most.max(bits)));
    // Out to a tick on either side, so that a lone point has an axis.
    let (least, most) = ((least / 5.0).floor() * 5.0, (most / 5.0).ceil() * 5.0);
    let top =
        points().map(|point| point.1).chain(chart.limit).map(|rate| rate.0).fold(0.001, f64::max)
            * 1.08;
    let round = |position: f64| (position * 10.0).round() / 10.0;
    let x =
        |size: Bytes| round(LEFT + (RIGHT - LEFT) * (bits(size) - least) / (most - least).max(1.0));
    let y = |rate: Rate| round(BOTTOM - (BOTTOM - TOP) * rate.0 / top);
    let step = step_for(top);
    let rates = (0..=(top / step) as usize).map(|index| Rate(index as f64 * step));
    let sizes = (0..60)
        .step_by(5)
        .map(|bits| Bytes(1 << bits))
        .filter(|&size| (least..=most).contains(&bits(size)));

    html! { figure.chart {
        figcaption {
            (chart.title) ", GB/s"
            @for (index, line) in chart.lines.iter().enumerate() { span.key.{ "line" (index) } { (line.0) } }
        }
        svg viewBox="0 0 475 275" role="img" aria-label=(chart.title) {
            @for rate in rates {
                line.grid x1=(LEFT) x2=(RIGHT) y1=(y(rate)) y2=(y(rate)) {}
                text x=(LEFT - 6.0) y=(y(rate) + 4.0) text-anchor="end" { (rate.0 as f32) }
            }
            @for size in sizes { text x=(x(size)) y=(BOTTOM + 18.0) text-anchor="middle" { (size.binary()) } }
            @if let Some(limit) = chart.limit {
                line.ceiling x1=(LEFT) x2=(RIGHT) y1=(y(limit)) y2=(y(limit)) {}
                text x=(LEFT + 4.0) y=(y(limit) - 5.0) { (chart.limit_name) ", " (limit) }
            }
            @for (index, (name, points)) in chart.lines.iter().enumerate() {
                g.{ "line" (index) } {
                    polyline points={ @for &(size, rate) in points { (x(size)) "," (y(rate)) " " } } {}
                    @for &(size, rate) in points {
                        circle cx=(x(size)) cy=(y(rate)) r="3" { title { (name) ", " (size.binary()) ": " (rate) } }
                    }
                }
            }
        }
    } }
}
