//! What `busway bench link` shows.

use std::collections::{BTreeMap, BTreeSet};

use busway_analysis::{
    Verdict,
    bench::{Bench, Curve},
    check::GpuCheck,
};
use busway_data::{
    Rate, cases,
    measurement::{Cause, Failure, Key, Measurement},
};
use serde::Serialize;

use crate::{
    check,
    document::{Block, Chart, Document, Render},
    format::{or_blank, percent},
    json::{ToJson, object},
};

impl Render for Bench {
    fn document(&self) -> Document {
        let mut document = Document::default();
        check::overview(&self.check, &mut document);
        for gpu in &self.check.gpus {
            check::details(&self.check, gpu, &mut document);
            curves(self, gpu, &mut document);
            largest_sizes(self, Some(gpu.index), &mut document);
        }
        largest_sizes(self, None, &mut document);
        peer_matrices(self, &mut document);
        failures(&self.failures, &mut document);
        check::describe_host(&self.check.host, &mut document);
        document
    }
}

impl ToJson for Bench {
    fn to_json(&self) -> impl Serialize {
        object! {
            #[serde(flatten)]
            check: self.check.to_json(),
            results: &self.results,
            curves: &self.curves,
            failures: &self.failures,
        }
    }
}

pub fn case_name(key: &Key) -> String {
    let place = key
        .peer
        .map(|peer| format!(" to GPU {peer}"))
        .or(key.node.map(|node| format!(", node {node}")));
    format!("{}{}", key.case, or_blank(place))
}

fn catalogue_order(case: &str) -> usize {
    cases::ALL.iter().position(|known| known.0 == case).unwrap_or(usize::MAX)
}

fn curves(bench: &Bench, gpu: &GpuCheck, document: &mut Document) {
    let mut curves: Vec<_> =
        bench.curves.iter().filter(|curve| curve.key.gpu == Some(gpu.index)).collect();
    if curves.is_empty() {
        return;
    }
    curves.sort_by_key(|curve| catalogue_order(&curve.key.case));
    document.heading("Throughput by copy size, from wall time");
    for (title, prefix) in [("Host-to-device (H2D)", "up/"), ("Device-to-host (D2H)", "down/")] {
        let line = |curve: &&Curve| {
            let points =
                curve.points.iter().filter_map(|point| Some((point.bytes, point.wall_rate()?)));
            Some((curve.key.case.strip_prefix(prefix)?.to_owned(), points.collect()))
        };
        let lines: Vec<_> = curves.iter().filter_map(line).collect();
        if !lines.is_empty() {
            document.0.push(Block::Chart(Chart {
                title: title.to_owned(),
                limit: gpu.link.map(|link| link.rate()),
                limit_name: "PCIe bandwidth",
                lines,
            }));
        }
    }

    let row = |label: String, cell: &dyn Fn(&Curve) -> String| {
        [label].into_iter().chain(curves.iter().map(|curve| cell(curve))).collect()
    };
    let sizes: BTreeSet<_> =
        curves.iter().flat_map(|curve| &curve.points).map(|point| point.bytes).collect();
    let rates = sizes.into_iter().map(|size| {
        row(size.binary(), &|curve| {
            or_blank(
                curve
                    .points
                    .iter()
                    .find(|point| point.bytes == size)
                    .and_then(Measurement::wall_rate),
            )
        })
    });
    let models = [
        row("smallest copy".to_owned(), &|curve| {
            or_blank(curve.points.first().map(|point| point.wall.median))
        }),
        row("half of peak at".to_owned(), &|curve| {
            or_blank(curve.half_rate_size.map(|size| size.binary()))
        }),
        row("fitted latency".to_owned(), &|curve| or_blank(curve.model.map(|model| model.latency))),
        row("fitted throughput".to_owned(), &|curve| or_blank(curve.model.map(|model| model.rate))),
        row("worst fit error".to_owned(), &|curve| {
            or_blank(curve.model.map(|model| percent(model.worst_error)))
        }),
    ];
    let header: Vec<_> =
        [""].into_iter().chain(curves.iter().map(|curve| curve.key.case.as_str())).collect();
    document.table(&header, rates.chain(models));
}

/// Lists each case at its largest size.
fn largest_sizes(bench: &Bench, gpu: Option<usize>, document: &mut Document) {
    let results = bench
        .results
        .iter()
        .map(|row| &row.measurement)
        .filter(|result| result.key.gpu == gpu && result.key.peer.is_none());
    let mut by_size: Vec<_> = results.collect();
    by_size.sort_by_key(|result| result.bytes);
    let largest: BTreeMap<_, _> = by_size
        .into_iter()
        .map(|result| ((catalogue_order(&result.key.case), &result.key), result))
        .collect();
    if largest.is_empty() {
        return;
    }
    document.heading(if gpu.is_some() { "Every case" } else { "The host" });
    let rate_of = |case: &str| largest.values().find(|result| result.key.case == case)?.rate();
    let rows = largest.values().flat_map(|result| {
        let row = vec![
            case_name(&result.key),
            result.bytes.binary(),
            or_blank(result.rate().filter(|_| !cases::is_latency(&result.key.case))),
            or_blank(result.on_gpu.map(|timing| timing.median)),
            result.wall.median.to_string(),
            format!("±{:.1}%", 100.0 * result.timing().spread),
        ];
        let sum = result.key.case.strip_prefix("both/down/").and_then(|kind| {
            let sum = Rate(rate_of(&format!("both/up/{kind}"))?.0 + result.rate()?.0);
            Some(vec!["  both directions together".to_owned(), String::new(), sum.to_string()])
        });
        [row].into_iter().chain(sum)
    });
    document.table(&["", "size", "throughput", "GPU time", "wall time", "spread"], rows);
}

fn peer_matrices(bench: &Bench, document: &mut Document) {
    let gpus: Vec<_> = bench.check.gpus.iter().map(|gpu| gpu.index).collect();
    let names: Vec<_> = gpus.iter().map(|gpu| format!("to GPU {gpu}")).collect();
    let header: Vec<_> = [""].into_iter().chain(names.iter().map(String::as_str)).collect();
    for (case, what) in cases::ALL {
        let results = bench
            .results
            .iter()
            .map(|row| &row.measurement)
            .filter(|result| result.key.case == *case);
        let cells: BTreeMap<_, _> = results
            .filter_map(|result| Some(((result.key.gpu?, result.key.peer?), result)))
            .collect();
        if cells.is_empty() {
            continue;
        }
        let figure = |result: &&Measurement| {
            if cases::is_latency(case) {
                result.time().to_string()
            } else {
                or_blank(result.rate())
            }
        };
        let row = |&from: &usize| {
            [format!("GPU {from}")]
                .into_iter()
                .chain(gpus.iter().map(|&to| or_blank(cells.get(&(from, to)).map(figure))))
                .collect()
        };
        document.heading(format!("{case}: {what}"));
        document.table(&header, gpus.iter().map(row));
    }
}

pub fn failures(failures: &[Failure], document: &mut Document) {
    let mut by_reason: BTreeMap<_, (BTreeSet<_>, BTreeSet<_>)> = BTreeMap::new();
    for failure in failures {
        let (cases, gpus) = by_reason.entry((failure.cause, &failure.reason)).or_default();
        cases.insert((catalogue_order(&failure.key.case), failure.key.case.as_str()));
        gpus.extend(failure.key.gpu);
    }
    if !by_reason.is_empty() {
        document.heading("Not measured");
    }
    for ((cause, reason), (cases, gpus)) in by_reason {
        let cases: Vec<_> = cases.into_iter().map(|case| case.1).collect();
        let gpus: Vec<_> = gpus.iter().map(usize::to_string).collect();
        let place =
            if gpus.is_empty() { String::new() } else { format!(" on GPU {}", gpus.join(", ")) };
        let text = format!("{}{place}: {reason}.", cases.join(", "));
        document.0.push(Block::Verdict(
            if cause == Cause::WrongBytes { Verdict::Faulty } else { Verdict::CannotTell },
            text,
        ));
    }
}
