//! Lines on two axes as SVG, coloured by the page's theme.

use busway_data::{Bytes, Rate};
use maud::{Markup, html};

use crate::document::{Axis, Chart, Line, Plot};

const LEFT: f64 = 50.0;
const RIGHT: f64 = 450.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 250.0;
const MAX_TICKS: usize = 12;

/// An axis, fitted to its values.
struct Scale {
    axis: Axis,
    ends: [f64; 2],
    ticks: Vec<f64>,
}

/// The round step that divides `top` into about five.
fn step_for(top: f64) -> f64 {
    let power = 10f64.powf((top / 6.0).log10().floor());
    let steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power);
    steps.into_iter().find(|step| top / step <= 7.0).unwrap_or(10.0 * power)
}

impl Axis {
    /// The base, if the axis is logarithmic.
    fn base(self) -> Option<f64> {
        match self {
            Self::Sizes => Some(32.0),
            Self::Powers(_, base) => Some(base),
            Self::Rates | Self::FromZero(_) => None,
        }
    }

    fn tick(self, value: f64) -> String {
        match self {
            Self::Sizes => Bytes(value.round() as u64).binary(),
            _ => (value as f32).to_string(),
        }
    }

    fn quantity(self, value: f64) -> String {
        match self {
            Self::Sizes => self.tick(value),
            Self::Rates => Rate(value).to_string(),
            Self::Powers(name, _) | Self::FromZero(name) => {
                format!("{} {name}", (value * 1e3).round() / 1e3)
            }
        }
    }
}

impl Scale {
    fn new(axis: Axis, values: impl Iterator<Item = f64>) -> Self {
        let values = values.filter(|value| value.is_normal() && *value > 0.0);
        let (least, most) = values
            .fold((f64::MAX, 0.001f64), |(least, most), value| (least.min(value), most.max(value)));
        let Some(base) = axis.base() else {
            let (top, step) = (most * 1.08, step_for(most * 1.08));
            let ticks = (0..=(top / step) as usize)
                .take(MAX_TICKS)
                .map(|index| index as f64 * step)
                .collect();
            return Self { axis, ends: [0.0, top], ticks };
        };
        // The axis extends to a tick on each side, so that it has a length even with one point.
        let low = (least.min(most).log(base) + 1e-9).floor();
        let high = (most.log(base) - 1e-9).ceil().max(low + 1.0);
        let ticks =
            (low as i32..=high as i32).take(MAX_TICKS).map(|power| base.powi(power)).collect();
        Self { axis, ends: [low, high], ticks }
    }

    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let value = self.axis.base().map_or(value, |base| value.log(base));
        let share = ((value - self.ends[0]) / (self.ends[1] - self.ends[0])).clamp(0.0, 1.0);
        ((from + (to - from) * share) * 10.0).round() / 10.0
    }
}

pub fn rate_against_size(chart: &Chart) -> Markup {
    let line = |(name, points): &(String, Vec<(Bytes, Rate)>)| {
        (name.clone(), points.iter().map(|(size, rate)| [size.0.max(1) as f64, rate.0]).collect())
    };
    let lines: Vec<Line> = chart.lines.iter().map(line).collect();
    let sizes =
        Scale::new(Axis::Sizes, lines.iter().flat_map(|line| &line.1).map(|point| point[0])).ticks;
    let limit = |limit: Rate| {
        (
            format!("{}, {limit}", chart.limit_name),
            sizes.iter().map(|&size| [size, limit.0]).collect(),
        )
    };
    let (title, limits) =
        (format!("{}, GB/s", chart.title), chart.limit.map(limit).into_iter().collect());
    draw(&Plot { title, x: Axis::Sizes, y: Axis::Rates, lone_points: 0, lines, limits })
}

pub fn draw(plot: &Plot) -> Markup {
    let points = || plot.lines.iter().chain(&plot.limits).flat_map(|line| &line.1);
    let (x_scale, y_scale) = (
        Scale::new(plot.x, points().map(|point| point[0])),
        Scale::new(plot.y, points().map(|point| point[1])),
    );
    let (x, y) =
        (|value| x_scale.place(value, LEFT, RIGHT), |value| y_scale.place(value, BOTTOM, TOP));
    let corners = |points: &[[f64; 2]]| html! { @for &[a, b] in points { (x(a)) "," (y(b)) " " } };
    let x_name = match plot.x {
        Axis::Powers(name, _) | Axis::FromZero(name) => Some(name),
        Axis::Sizes | Axis::Rates => None,
    };
    html! { figure.chart {
        figcaption {
            (plot.title)
            @for (index, line) in plot.lines.iter().enumerate() { span.key.{ "line" (index) } { (line.0) } }
            @for limit in &plot.limits { span.key.dashed { (limit.0) } }
        }
        svg viewBox={ "0 0 475 " (if x_name.is_some() { 292 } else { 275 }) } role="img" aria-label=(plot.title) {
            @for &tick in &y_scale.ticks {
                line.grid x1=(LEFT) x2=(RIGHT) y1=(y(tick)) y2=(y(tick)) {}
                text x=(LEFT - 6.0) y=(y(tick) + 4.0) text-anchor="end" { (plot.y.tick(tick)) }
            }
            @for &tick in &x_scale.ticks { text x=(x(tick)) y=(BOTTOM + 18.0) text-anchor="middle" { (plot.x.tick(tick)) } }
            @if let Some(name) = x_name { text x=((LEFT + RIGHT) / 2.0) y=(BOTTOM + 36.0) text-anchor="middle" { (name) } }
            @for limit in &plot.limits { polyline.ceiling points=(corners(&limit.1)) {} }
            @for (index, (name, points)) in plot.lines.iter().enumerate() {
                g.{ "line" (index) } {
                    polyline points=(corners(points.get(plot.lone_points..).unwrap_or_default())) {}
                    @for &[a, b] in points {
                        circle cx=(x(a)) cy=(y(b)) r="3" { title { (name) ", " (plot.x.quantity(a)) ": " (plot.y.quantity(b)) } }
                    }
                }
            }
        }
    } }
}
