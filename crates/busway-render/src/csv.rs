//! A benchmark as CSV: a row for each case and size, and one for each case that gave nothing.

use busway_analysis::bench::Bench;
use busway_data::measurement::Key;
use serde_json::Value;

use crate::{format::or_blank, json::ToJson};

const HEADER: [&str; 13] = [
    "case",
    "gpu",
    "peer",
    "node",
    "bytes",
    "gb_per_s",
    "gpu_ns",
    "gpu_spread",
    "wall_gb_per_s",
    "wall_ns",
    "wall_spread",
    "samples",
    "failure",
];

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(text: &str) -> String {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        format!("'{text}")
    } else {
        text.to_owned()
    }
}

pub fn to_csv(bench: &Bench) -> String {
    let key = |key: &Key| {
        vec![as_text(&key.case), or_blank(key.gpu), or_blank(key.peer), or_blank(key.node)]
    };
    let decimal = |value: Option<f64>| or_blank(value.map(|value| format!("{value:.6}")));
    let results = bench.results.iter().map(|row| {
        let (result, on_gpu) = (&row.measurement, row.measurement.on_gpu);
        let figures = vec![
            result.bytes.0.to_string(),
            decimal(row.gb_per_s),
            or_blank(on_gpu.map(|timing| timing.median.0)),
            decimal(on_gpu.map(|timing| timing.spread)),
            decimal(row.wall_gb_per_s),
            result.wall.median.0.to_string(),
            decimal(Some(result.wall.spread)),
            result.timing().samples.to_string(),
            String::new(),
        ];
        [key(&result.key), figures].concat()
    });
    let failures = bench.failures.iter().map(|failure| {
        [key(&failure.key), vec![String::new(); 8], vec![as_text(&failure.reason)]].concat()
    });

    write([HEADER.map(str::to_owned).to_vec()].into_iter().chain(results).chain(failures))
}

/// Writes a row for each value in the JSON, with its path. Experiments differ too much to share
/// columns.
pub fn figures_to_csv(result: &impl ToJson) -> String {
    fn add(path: String, value: &Value, rows: &mut Vec<Vec<String>>) {
        let within = |name: &dyn ToString| format!("{path}/{}", name.to_string());
        match value {
            Value::Null => {}
            Value::Array(items) => {
                items.iter().enumerate().for_each(|(index, item)| add(within(&index), item, rows))
            }
            Value::Object(items) => {
                items.iter().for_each(|(name, item)| add(within(name), item, rows))
            }
            Value::String(text) => rows.push(vec![path, as_text(text)]),
            _ => rows.push(vec![path, value.to_string()]),
        }
    }
    let mut rows = vec![vec!["path".to_owned(), "value".to_owned()]];
    add(
        String::new(),
        &serde_json::to_value(result.to_json()).expect("a result is JSON"),
        &mut rows,
    );
    write(rows.into_iter())
}

fn write(mut rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut writer = ::csv::Writer::from_writer(Vec::new());
    rows.try_for_each(|row| writer.write_record(row)).expect("every row has the header's length");
    String::from_utf8(writer.into_inner().expect("memory takes any write"))
        .expect("the cells were text")
}
