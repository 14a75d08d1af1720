//! Documents as one HTML file, which needs no network.

mod chart;
mod flame_graph;
mod memories;
mod timeline;

use busway_analysis::Verdict;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::document::{Bar, Block, Callout, Document, Shares, figure_columns};

pub fn to_html(title: &str, document: &Document) -> String {
    let has_script = document.0.iter().any(|block| matches!(block, Block::Timeline(_)));
    let scripts = if has_script { "; script-src 'unsafe-inline'" } else { "" };
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content={ "default-src 'none'; style-src 'unsafe-inline'" (scripts) };
                title { (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { main { h1 { (title) } @for part in &document.0 { (block(part)) } } }
        }
    }
    .into_string()
}

fn block(block: &Block) -> Markup {
    match block {
        Block::Heading(text) => html! { h2 { (text) } },
        Block::Sentence(text) => html! { p { (text) } },
        Block::Verdict(verdict, text) => html! { p.verdict.(verdict.id()) { (text) } },
        Block::Advice { purpose, command } => html! { p { (purpose) ": " code { (command) } } },
        Block::Findings(findings) => html! { @for found in findings { (finding(found)) } },
        Block::Bars(all) => bars(all),
        Block::Shares(all) => shares(all),
        Block::FlameGraph(frames) => flame_graph::draw(frames),
        Block::Chart(curves) => chart::rate_against_size(curves),
        Block::Plot(plot) => chart::draw(plot),
        Block::Timeline(lanes) => timeline::draw(lanes),
        Block::Memories(chart) => memories::draw(chart),
        Block::Table { header, rows } => {
            let is_figures = figure_columns(header, rows);
            html! { .scroll { table {
                thead { tr { @for (cell, &right) in header.iter().zip(&is_figures) { th.figure[right] { (cell) } } } }
                tbody { @for row in rows { tr { @for (cell, &right) in row.iter().zip(&is_figures) { td.figure[right] { (cell) } } } } }
            } } }
        }
        Block::Path(steps) => html! { .path {
            .node { "GPU" }
            @for step in steps {
                .hop.narrowest[step.is_narrowest] { b { (step.link) } small { (step.note) } }
                .node { (step.port) }
            }
        } },
    }
}

fn finding(Callout { verdict, message }: &Callout) -> Markup {
    html! { section.finding.(if *verdict == Verdict::Healthy { "note" } else { verdict.id() }) {
        p { b { (message.headline) } " " (message.detail) }
        @for fix in &message.fixes { p { (fix.purpose) ": " code { (fix.command) } } }
    } }
}

fn shares(shares: &Shares) -> Markup {
    html! { .scroll { table.shares {
        thead { tr {
            th {} th {} th.figure { "span" }
            @for (index, part) in Shares::PARTS.iter().enumerate() {
                th.figure { span class={ "key part" (index) } {} (part) }
            }
        } }
        tbody { @for (name, times) in &shares.rows { tr {
            td { (name) }
            td { .split { @for (index, time) in times.iter().enumerate() {
                div class={ "part" (index) } style={ "flex-grow:" (time) } {}
            } } }
            @for figure in Shares::figures(*times) { td.figure { (figure) } }
        } } }
    } } }
}

/// Draws all the bars to one scale, and then the short ones again so that they can be read.
fn bars(all: &[Bar]) -> Markup {
    let length = |bar: &Bar| bar.value.0.max(bar.limit.map_or(0.0, |limit| limit.0));
    let draw = |caption: &str, bars: &[&Bar]| {
        let scale = bars.iter().copied().map(length).fold(f64::MIN_POSITIVE, f64::max);
        let width = |value: f64| format!("width:{:.2}%", 100.0 * value / scale);
        html! { figure { figcaption { (caption) } .bars { @for bar in bars {
            span { (bar.label) }
            .track {
                @if let Some(limit) = bar.limit { .limit style=(width(limit.0)) {} }
                .value style=(width(bar.value.0)) {}
            }
            span.figure { b { (bar.value) } @if let Some(limit) = bar.limit { " of " (limit) } }
            small { (bar.note) }
        } } } }
    };
    let longest = all.iter().map(length).fold(0.0, f64::max);
    let short: Vec<_> = all.iter().filter(|bar| length(bar) < longest / 4.0).collect();
    html! {
        (draw("Measured, and its limit, drawn to scale", &all.iter().collect::<Vec<_>>()))
        @if short.len() > 1 { (draw("The short bars, enlarged", &short)) }
    }
}
