//! The idle share, the strategies' gains, the size at which the GPU wins, and the roofline.

use std::collections::BTreeMap;

use busway_data::{
    Rate, cases,
    experiments::{Strategy, Workload},
    machine::Machine,
    stats::Timing,
};
use serde::Serialize;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Matmul {
    pub products: Vec<Row>,
    pub sum: Option<Row>,
    /// The smallest size from which the GPU beats the CPU even with pageable copies.
    pub gpu_wins_from: Option<u32>,
    pub roofs: Roofline,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub times: Workload,
    /// The share of the pageable round trip that the GPU spends waiting for copies.
    pub idle_share: f64,
    /// This counts only the kernel's time, and the next field the whole round trip.
    pub tflop_per_s: f64,
    pub round_trip_tflop_per_s: f64,
    pub flop_per_byte: f64,
    pub gains: BTreeMap<Strategy, Gain>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Gain {
    /// The speed-up over pageable memory.
    pub speed_up: f64,
    /// The share of the pageable strategy's copy time that this strategy saves.
    pub recovered: f64,
    /// The strategy's time divided by the time with resident data.
    pub over_resident: f64,
    pub tflop_per_s: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Roofline {
    pub tflop_per_s: f64,
    #[serde(rename = "device_gb_per_s")]
    pub device: Option<Rate>,
    #[serde(rename = "link_gb_per_s")]
    pub link: Option<Rate>,
}

impl Matmul {
    /// The product whose size is nearest to 4096², which summaries quote. There is always one.
    pub fn typical(&self) -> &Row {
        let nearest = self.products.iter().min_by_key(|row| row.times.size.abs_diff(4096));
        nearest.expect("there are products")
    }
}

impl Row {
    /// Whether the GPU beats the CPU with resident data, and whether it does with copies included.
    pub fn beats_cpu(&self) -> Option<[bool; 2]> {
        let (cpu, times) = (self.times.cpu?.nanos(), &self.times);
        Some([times.compute.nanos() < cpu, round_trip(times) < cpu])
    }
}

fn round_trip(times: &Workload) -> f64 {
    let steps = || [times.up, times.compute, times.down].map(Timing::nanos).iter().sum();
    times.strategies.get(&Strategy::Pageable).map_or_else(steps, |&whole| whole.nanos())
}

fn row(times: &Workload, flop_per_element: f64) -> Row {
    let (whole, flops) = (round_trip(times), flop_per_element * f64::from(times.size).powi(2));
    let resident = times.strategies.get(&Strategy::Resident).unwrap_or(&times.compute).nanos();
    let transfers = times.up.nanos() + times.down.nanos();
    let gain = |own: f64| Gain {
        speed_up: whole / own,
        recovered: (whole - own) / (whole - resident).max(1.0),
        over_resident: own / resident,
        tflop_per_s: flops / own / 1e3,
    };
    Row {
        idle_share: transfers / (transfers + times.compute.nanos()),
        tflop_per_s: flops / times.compute.nanos() / 1e3,
        round_trip_tflop_per_s: flops / whole / 1e3,
        // Three float32 matrices are copied, which is 12 bytes for each element.
        flop_per_byte: flop_per_element / 12.0,
        gains: times
            .strategies
            .iter()
            .map(|(&strategy, &own)| (strategy, gain(own.nanos())))
            .collect(),
        times: times.clone(),
    }
}

pub fn analyse(machine: &Machine) -> Option<Matmul> {
    let found = &machine.experiments;
    let products: Vec<_> =
        found.products.iter().map(|times| row(times, 2.0 * f64::from(times.size))).collect();
    let compared = products.iter().filter_map(|row| Some((row.times.size, row.beats_cpu()?[1])));
    let rates = products
        .iter()
        .flat_map(|row| row.gains.values().map(|gain| gain.tflop_per_s).chain([row.tflop_per_s]));
    Some(Matmul {
        sum: found.sum.as_ref().map(|times| row(times, 1.0)),
        gpu_wins_from: compared.rev().take_while(|size| size.1).last().map(|size| size.0),
        roofs: Roofline {
            tflop_per_s: rates.reduce(f64::max)?,
            device: machine.rate(cases::DEVICE_READ, found.gpu),
            link: machine.rate(cases::UP_PINNED, found.gpu),
        },
        products,
    })
}
