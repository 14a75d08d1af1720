//! Whether pinning threads to cores reduces jitter.

use busway_data::{
    Nanos, experiments,
    stats::{quantiles, sign_test, variation},
};
use serde::Serialize;

/// A significance level of 5%, with a Bonferroni correction for six comparisons.
const SIGNIFICANCE_LEVEL: f64 = 0.05 / 6.0;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Jitter {
    pub allowed_cpus: String,
    pub pinned_cpus: String,
    pub rows: Vec<Row>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Row {
    pub work: String,
    pub has_neighbour: bool,
    pub free: Times,
    pub pinned: Times,
    /// This comes from a sign test over the rounds, since the samples within a round are not
    /// independent.
    pub p_value: f64,
    pub pinning: Effect,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    Steadier,
    LessSteady,
    NotSignificant,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Times {
    #[serde(rename = "p50_ns")]
    pub p50: Nanos,
    #[serde(rename = "p99_ns")]
    pub p99: Nanos,
    /// The coefficient of variation: the standard deviation divided by the mean.
    pub variation: f64,
    pub samples: usize,
}

fn numbers(times: &[Nanos]) -> Vec<f64> {
    times.iter().map(|time| time.0 as f64).collect()
}

fn times(rounds: &[Vec<Nanos>]) -> Option<Times> {
    let all = numbers(&rounds.concat());
    let [p50, p99] = quantiles(&all, [0.5, 0.99])?.map(|time| Nanos(time as u64));
    Some(Times { p50, p99, variation: variation(&all), samples: all.len() })
}

pub fn analyse(found: &experiments::Jitter) -> Jitter {
    let row = |trials: &experiments::Trials| {
        let rounds = trials.free.iter().zip(&trials.pinned);
        let gains: Vec<_> = rounds
            .map(|(free, pinned)| variation(&numbers(free)) - variation(&numbers(pinned)))
            .collect();
        let [better, worse] =
            [1.0, -1.0].map(|sign| gains.iter().filter(|&&gain| sign * gain > 0.0).count());
        let p_value = sign_test(better, worse);
        Some(Row {
            work: trials.work.clone(),
            has_neighbour: trials.has_neighbour,
            free: times(&trials.free)?,
            pinned: times(&trials.pinned)?,
            p_value,
            pinning: match p_value < SIGNIFICANCE_LEVEL {
                true if better > worse => Effect::Steadier,
                true => Effect::LessSteady,
                false => Effect::NotSignificant,
            },
        })
    };
    Jitter {
        allowed_cpus: found.allowed_cpus.clone(),
        pinned_cpus: found.pinned_cpus.clone(),
        rows: found.trials.iter().filter_map(row).collect(),
    }
}
