//! Checks `busway fit` against a table of measured decode speeds.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, anyhow, ensure};
use busway_analysis::fit::{Cache, FitRequest, Measured, Overrides, Placement, SystemSpec, fit};
use busway_data::{Bytes, Rate, llm::Llm, machine::Machine, stats::quantiles};
use serde::Deserialize;

/// The median errors to stay within: from specifications, and after calibration on two points.
const TARGETS: [f64; 2] = [0.15, 0.04];

#[derive(Deserialize)]
struct Row {
    series: String,
    file_gb: f64,
    layers: usize,
    /// `ngl` or `n_cpu_moe`.
    knob: String,
    value: usize,
    decode_tok_s: f64,
    vram_gb_per_s: f64,
    ram_gb_per_s: f64,
    /// A mixture of experts says `128 experts a layer, 8 active` here.
    note: String,
}

impl Row {
    fn measured(&self) -> Measured {
        let placement = match self.knob.as_str() {
            "ngl" => Placement::layers(self.value.min(self.layers)),
            _ => Placement { gpu_layers: self.layers, cpu_experts: self.value },
        };
        Measured::decode(placement, self.decode_tok_s)
    }

    fn experts(&self) -> Option<[u32; 2]> {
        let before = |word| self.note.split_once(word)?.0.rsplit(' ').next()?.parse().ok();
        Some([before(" active")?, before(" experts")?])
    }
}

/// The relative error of each of `asked`, after calibration on `known`.
fn errors(asked: &[Row], known: &[&Row]) -> anyhow::Result<Vec<f64>> {
    let first = asked.first().context("a series needs three points")?;
    let llm = Llm::of_size(Bytes((first.file_gb * 1e9) as u64), first.layers, first.experts());
    let [vram_rate, ram_rate] = [first.vram_gb_per_s, first.ram_gb_per_s].map(Rate).map(Some);
    let request = FitRequest {
        system: &SystemSpec::new(
            &Machine::default(),
            Overrides { vram_rate, ram_rate, ..Overrides::default() },
        ),
        cache: Cache::DEFAULT,
        measured: &Vec::from_iter(known.iter().map(|row| row.measured())),
        platforms: &[],
    };
    let found = fit(&llm, &request).map_err(|reason| anyhow!("{reason:?}"))?;
    let error = |row: &Row| {
        let point = match row.measured().placement {
            Placement { gpu_layers, cpu_experts: 0 } => found.curve.get(gpu_layers),
            Placement { cpu_experts, .. } => found.expert_curve.get(cpu_experts),
        };
        Ok(point.context("a row is off the curve")?.decode_tok_per_s / row.decode_tok_s - 1.0)
    };
    asked.iter().map(error).collect()
}

pub fn check(file: &Path) -> anyhow::Result<()> {
    let mut series = BTreeMap::<_, Vec<Row>>::new();
    for row in csv::Reader::from_path(file)?.into_deserialize::<Row>() {
        let row = row?;
        series.entry(row.series.clone()).or_default().push(row);
    }
    let mut all = [Vec::new(), Vec::new()];
    for (name, rows) in &series {
        let [first, between @ .., last] = &rows[..] else { continue };
        let both = [errors(rows, &[])?, errors(between, &[first, last])?];
        for (errors, (all, how)) in both.iter().zip(all.iter_mut().zip(["specified", "calibrated"]))
        {
            let shown = errors.iter().map(|error| format!("{:+.1}%", 100.0 * error));
            println!("{name} {how:10} {}", Vec::from_iter(shown).join(" "));
            all.extend(errors.iter().map(|error| error.abs()));
        }
    }
    for (errors, target) in all.iter().zip(TARGETS) {
        let [median] = quantiles(errors, [0.5]).context("the table has no series")?;
        println!("median error {:.1}% of {} points", 100.0 * median, errors.len());
        ensure!(median <= target, "the target is {}%", 100.0 * target);
    }
    Ok(())
}
