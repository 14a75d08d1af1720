//! `busway bench link`: the measurements, with a cost model for each curve.

use std::collections::BTreeMap;

use busway_data::{
    Bytes,
    cost::{CostModel, half_rate_size},
    machine::Machine,
    measurement::{Failure, Key, Measurement},
};
use serde::Serialize;

use crate::check::{Check, check};

#[derive(Debug, Clone, PartialEq)]
pub struct Bench {
    pub check: Check,
    pub results: Vec<Row>,
    pub curves: Vec<Curve>,
    pub failures: Vec<Failure>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub measurement: Measurement,
    /// This uses the GPU's own timing where the case has one.
    pub gb_per_s: Option<f64>,
    pub wall_gb_per_s: Option<f64>,
}

/// A case that was measured at several sizes. It uses wall time, which is what programs see.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Curve {
    #[serde(flatten)]
    pub key: Key,
    pub model: Option<CostModel>,
    #[serde(rename = "half_rate_bytes")]
    pub half_rate_size: Option<Bytes>,
    /// The smallest size comes first.
    #[serde(skip)]
    pub points: Vec<Measurement>,
}

pub fn bench(machine: &Machine) -> Bench {
    let mut by_key: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for measurement in &machine.measurements {
        by_key.entry(&measurement.key).or_default().push(measurement.clone());
    }
    let curve = |(key, mut points): (&Key, Vec<Measurement>)| {
        points.sort_by_key(|point| point.bytes);
        let times: Vec<_> = points.iter().map(|point| (point.bytes, point.wall.median)).collect();
        Curve {
            key: key.clone(),
            model: CostModel::fit(&times),
            half_rate_size: half_rate_size(&times),
            points,
        }
    };
    let row = |measurement: &Measurement| Row {
        gb_per_s: measurement.rate().map(|rate| rate.0),
        wall_gb_per_s: measurement.wall_rate().map(|rate| rate.0),
        measurement: measurement.clone(),
    };
    Bench {
        check: check(machine, None),
        results: machine.measurements.iter().map(row).collect(),
        curves: by_key.into_iter().filter(|(_, points)| points.len() > 1).map(curve).collect(),
        failures: machine.failures.clone(),
    }
}
