//! The timeline's markup. Its script reads the data from the page, so no name is ever code.

use maud::{Markup, PreEscaped, html};

use crate::{
    document::{Lane, Timeline},
    format::time,
};

pub fn draw(timeline: &Timeline) -> Markup {
    html! {
        figure #timeline data-span=(timeline.span) {
            figcaption { "Scroll or press + and − to zoom, drag or press ← and → to pan, double-click to reset." }
            @if let Some([start, end]) = timeline.typical_step { p {
                button data-view={ (start) "," (end) } { "One typical step (" (time(end - start)) ")" }
                " "
                button data-view={ "0," (timeline.span) } { "The whole trace" }
            } }
            @for lane in &timeline.lanes { .lane { (row(lane)) } }
            @for lane in &timeline.findings { .lane.chosen hidden { (row(lane)) } }
            .lane { small {} .axis { @for _ in 0..5 { small {} } } }
            output {}
            ol hidden { @for label in &timeline.labels { li { (label) } } }
        }
        script { (PreEscaped(include_str!("timeline.js"))) }
    }
}

fn row(lane: &Lane) -> Markup {
    let starts = [0].into_iter().chain(lane.spans.iter().map(|span| span.start));
    let numbers = lane.spans.iter().zip(starts).map(|(span, previous)| {
        format!("{},{},{},{}", span.start - previous, span.end - span.start, span.idle, span.label)
    });
    html! {
        small { (lane.title) }
        canvas class={ "line" (lane.kind) } tabindex="0" data-spans=(numbers.collect::<Vec<_>>().join(",")) {}
    }
}
