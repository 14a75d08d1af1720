//! A check in Prometheus's text format, for node_exporter's textfile collector.

use std::{collections::BTreeMap, fmt::Write};

use busway_analysis::{Verdict, check::Check};
use busway_data::Link;

use crate::text::printable;

/// Each metric's help text and its samples by label set, which must not repeat.
#[derive(Default)]
struct Metrics(BTreeMap<&'static str, (&'static str, BTreeMap<String, f64>)>);

impl Metrics {
    fn add(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: &[(&str, &str)],
        value: Option<f64>,
    ) {
        let Some(value) = value.filter(|value| value.is_finite()) else { return };
        let escaped = |text: &str| printable(text).replace('\\', r"\\").replace('"', "\\\"");
        let labels: Vec<_> =
            labels.iter().map(|(key, value)| format!(r#"{key}="{}""#, escaped(value))).collect();
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        self.0.entry(name).or_insert((help, BTreeMap::new())).1.insert(labels, value);
    }
}

pub fn to_prometheus(check: &Check) -> String {
    let mut metrics = Metrics::default();
    metrics.add("gpus", "GPUs checked.", &[], Some(check.gpus.len() as f64));
    let omissions = Some(check.omissions.len() as f64).filter(|&count| count > 0.0);
    metrics.add("omissions", "Parts that the input is known to lack.", &[], omissions);
    for gpu in &check.gpus {
        let index = gpu.index.to_string();
        let own =
            [("gpu", index.as_str()), ("address", gpu.address.as_deref().unwrap_or_default())];
        let mut add = |name, help, labels: &[(&str, &str)], value| {
            metrics.add(name, help, &[&own[..], labels].concat(), value)
        };

        add(
            "gpu_info",
            "The GPU's model.",
            &[("name", gpu.name.as_deref().unwrap_or_default())],
            Some(1.0),
        );
        for verdict in Verdict::ALL {
            add(
                "verdict",
                "1 for the GPU's verdict, and 0 for the others.",
                &[("verdict", verdict.id())],
                Some((gpu.verdict == verdict).into()),
            );
        }
        for finding in &gpu.findings {
            add(
                "finding",
                "1 for each finding.",
                &[("id", finding.id()), ("verdict", finding.verdict().id())],
                Some(1.0),
            );
        }
        add(
            "under_load",
            "1 if the link's state was read under load.",
            &[],
            Some(gpu.gpu.load.is_loaded().into()),
        );
        for (which, link) in
            [("card", gpu.path.card), ("ceiling", gpu.path.ceiling), ("state", gpu.path.state)]
        {
            let label = [("link", which)];
            add(
                "link_generation",
                "PCIe generation.",
                &label,
                link.map(Link::generation).map(f64::from),
            );
            add("link_width", "PCIe lanes.", &label, link.map(Link::width).map(f64::from));
            add(
                "link_bytes_per_second",
                "The line rate, each way.",
                &label,
                link.map(|link| (link.rate().0 * 1e9).round()),
            );
        }
        for throughput in &gpu.throughputs {
            add(
                "measured_bytes_per_second",
                "Measured rates.",
                &[("case", throughput.case)],
                Some((throughput.measured.0 * 1e9).round()),
            );
        }
        add(
            "replays_total",
            "PCIe replays since the GPU was reset.",
            &[],
            gpu.gpu.replays.map(|replays| replays.total as f64),
        );
        for port in &gpu.gpu.path {
            for (kind, errors) in
                [("corrected", port.corrected_errors), ("uncorrected", port.uncorrected_errors)]
            {
                let labels = [("port", port.address.as_str()), ("kind", kind)];
                add(
                    "port_errors_total",
                    "PCIe errors since boot, at each port of the path.",
                    &labels,
                    errors.map(|errors| errors.total as f64),
                );
            }
        }
    }

    let mut text = String::new();
    for (name, (help, samples)) in metrics.0 {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(text, "# HELP busway_{name} {help}\n# TYPE busway_{name} {kind}");
        samples
            .iter()
            .for_each(|(labels, value)| _ = writeln!(text, "busway_{name}{labels} {value}"));
    }
    text
}
