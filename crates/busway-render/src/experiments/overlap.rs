//! The gain from overlapping CPU and GPU work.

use busway_analysis::experiments::overlap::Row;

use crate::{
    document::{Axis, Block, Document, Plot},
    format::{percent, timed},
};

fn ratio(row: &Row) -> String {
    format!("{}:{}", row.times.ratio[0], row.times.ratio[1])
}

pub fn answer(rows: &[Row]) -> Option<String> {
    let best =
        rows.iter().max_by(|a, b| a.double_buffered_saving.total_cmp(&b.double_buffered_saving))?;
    let say = |row: &Row| format!("{} at {}", percent(row.double_buffered_saving), ratio(row));
    Some(format!(
        "By the ratio of CPU to GPU time, double buffering saves {} and {}.",
        say(best),
        say(rows.last()?)
    ))
}

pub fn section(rows: &[Row], document: &mut Document) {
    if rows.is_empty() {
        return;
    }
    document.heading("Preparing the next batch while this one computes");
    let line = |name: &str, saving: fn(&Row) -> f64| {
        let point = |row: &Row| {
            let [cpu, gpu] = row.times.ratio.map(f64::from);
            [cpu / gpu, 100.0 * saving(row).max(0.0)]
        };
        (name.to_owned(), rows.iter().map(point).collect())
    };
    document.0.push(Block::Plot(Plot {
        title: "Time saved, %".to_owned(),
        x: Axis::Powers("CPU time ÷ GPU time", 2.0),
        y: Axis::FromZero("%"),
        lines: vec![
            line("interleaved", |row| row.interleaved_saving),
            line("double-buffered", |row| row.double_buffered_saving),
        ],
        lone_points: 0,
        limits: vec![line("theoretical maximum", |row| row.most_saving)],
    }));
    let row = |row: &Row| {
        let times = &row.times;
        vec![
            ratio(row),
            timed(times.serial),
            timed(times.interleaved),
            percent(row.interleaved_saving),
            timed(times.double_buffered),
            percent(row.double_buffered_saving),
            percent(row.most_saving),
        ]
    };
    document.table(
        &[
            "CPU:GPU",
            "serial",
            "interleaved",
            "saved",
            "double-buffered",
            "saved",
            "theoretical maximum",
        ],
        rows.iter().map(row),
    );
}
