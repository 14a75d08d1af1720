//! The format-independent form that every result takes before it is drawn.

use busway_analysis::{Verdict, report::IdleFrame};
use busway_data::{Bytes, Rate};

use crate::{
    format::{percent, time},
    message::Message,
};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Document(pub Vec<Block>);

#[derive(Debug, Clone, PartialEq)]
pub enum Block {
    Heading(String),
    Sentence(String),
    /// The answer, which comes first.
    Verdict(Verdict, String),
    /// Columns of figures are aligned to the right. Rows may be short.
    Table {
        header: Vec<String>,
        rows: Vec<Vec<String>>,
    },
    /// A line to type, and what it is for.
    Advice {
        purpose: String,
        command: String,
    },
    Findings(Vec<Callout>),
    /// All the bars share one scale.
    Bars(Vec<Bar>),
    /// Wholes that divide into the same parts.
    Shares(Shares),
    /// Only HTML draws it.
    FlameGraph(Vec<IdleFrame>),
    /// The steps are ordered from the GPU towards the CPU.
    Path(Vec<Step>),
    /// Throughput against copy size. Only HTML draws it, so a table must accompany it.
    Chart(Chart),
    /// Any other line chart. Only HTML draws it, so a table must accompany it.
    Plot(Plot),
    /// Only HTML draws it.
    Timeline(Timeline),
    /// Only HTML draws it, so a table must accompany it.
    Memories(Box<MemoryChart>),
}

/// A finding as it is drawn. With a `Healthy` verdict it is drawn as a note.
#[derive(Debug, Clone, PartialEq)]
pub struct Callout {
    pub verdict: Verdict,
    pub message: Message,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Timeline {
    pub span: i64,
    /// The first label is for merged spans.
    pub labels: Vec<String>,
    pub lanes: Vec<Lane>,
    pub typical_step: Option<[i64; 2]>,
    /// Each finding's id and spans, in the order of the findings.
    pub findings: Vec<Lane>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Shares {
    /// Each whole's name, and the time of each of its parts.
    pub rows: Vec<(String, [i64; 4])>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Lane {
    pub title: String,
    /// The kind of work in the lane, which picks its colour.
    pub kind: usize,
    pub spans: Vec<Span>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Span {
    pub start: i64,
    pub end: i64,
    /// The part of a merged span in which nothing ran.
    pub idle: i64,
    pub label: usize,
}

impl Shares {
    pub const PARTS: [&str; 4] = ["compute", "transfers", "GPU to GPU", "idle"];

    /// A row's total, and then each part's share of it.
    pub fn figures(times: [i64; 4]) -> impl Iterator<Item = String> {
        let total: i64 = times.iter().sum();
        [time(total)]
            .into_iter()
            .chain(times.map(|part| percent(part as f64 / total.max(1) as f64)))
    }
}

/// A kernel, L2 and the memories behind it.
#[derive(Debug, Clone, PartialEq)]
pub struct MemoryChart {
    pub title: String,
    /// The captions under the kernel's box and the L2 box.
    pub kernel_note: String,
    pub cache_note: String,
    /// System memory, then device memory.
    pub memories: [Memory; 2],
}

#[derive(Debug, Clone, PartialEq)]
pub struct Memory {
    pub name: &'static str,
    pub note: String,
    /// Loads and stores between the kernel and L2.
    pub requested: [Flow; 2],
    /// Loads and stores between L2 and the memory.
    pub served: [Flow; 2],
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Flow {
    pub label: String,
    /// The share of the memory's bandwidth.
    pub share: Option<f64>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Bar {
    pub label: String,
    pub value: Rate,
    pub limit: Option<Rate>,
    pub note: String,
}

/// A link, and the port at its upper end.
#[derive(Debug, Clone, PartialEq)]
pub struct Step {
    pub link: String,
    pub port: String,
    pub note: String,
    pub is_narrowest: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Chart {
    pub title: String,
    pub limit: Option<Rate>,
    pub limit_name: &'static str,
    pub lines: Vec<(String, Vec<(Bytes, Rate)>)>,
}

/// A line's name and its points.
pub type Line = (String, Vec<[f64; 2]>);

#[derive(Debug, Clone, PartialEq)]
pub struct Plot {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    pub lines: Vec<Line>,
    /// How many of each line's first points are drawn unconnected.
    pub lone_points: usize,
    /// These lines are dashed.
    pub limits: Vec<Line>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Axis {
    Sizes,
    Rates,
    /// A linear axis, with the name of its unit.
    FromZero(&'static str),
    /// A logarithmic axis, with a tick at each power of the base.
    Powers(&'static str, f64),
}

/// Whether each of a table's columns holds figures.
pub fn figure_columns(header: &[String], rows: &[Vec<String>]) -> Vec<bool> {
    let is_figure = |cell: &String| {
        cell.is_empty()
            || cell.starts_with(|c: char| c.is_ascii_digit() || c == '±')
            || cell.ends_with('%')
    };
    (0..header.len())
        .map(|column| column > 0 && rows.iter().all(|row| row.get(column).is_none_or(is_figure)))
        .collect()
}

pub trait Render {
    fn document(&self) -> Document;
}

impl Document {
    pub fn heading(&mut self, text: impl Into<String>) {
        self.0.push(Block::Heading(text.into()));
    }

    pub fn sentence(&mut self, text: impl Into<String>) {
        self.0.push(Block::Sentence(text.into()));
    }

    /// Adds nothing if there are no rows.
    pub fn table(&mut self, header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
        let rows: Vec<_> = rows.into_iter().collect();
        if !rows.is_empty() {
            self.0.push(Block::Table {
                header: header.iter().map(|&title| title.to_owned()).collect(),
                rows,
            });
        }
    }

    pub fn advice(&mut self, purpose: impl Into<String>, command: impl Into<String>) {
        self.0.push(Block::Advice { purpose: purpose.into(), command: command.into() });
    }
}
