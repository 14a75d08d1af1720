//! Summaries of repeated timings.

use serde::{Deserialize, Serialize};

use crate::Nanos;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    #[serde(rename = "median_ns")]
    pub median: Nanos,
    /// Half the interquartile range, as a share of the median. One stall does not move it.
    pub spread: f64,
    pub samples: usize,
}

impl Timing {
    /// `None` without samples.
    pub fn of(samples: &[Nanos]) -> Option<Self> {
        let times: Vec<_> = samples.iter().map(|time| time.0 as f64).collect();
        let [low, median, high] = quantiles(&times, [0.25, 0.5, 0.75])?;
        let spread = (high - low) / 2.0 / median.max(1.0);
        Some(Self { median: Nanos(median.round() as u64), spread, samples: samples.len() })
    }
}

/// Interpolated between neighbours. `None` without values.
pub fn quantiles<const N: usize>(values: &[f64], shares: [f64; N]) -> Option<[f64; N]> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let last = sorted.len().checked_sub(1)?;
    Some(shares.map(|share| {
        let position = share * last as f64;
        let [below, above] = [position.floor(), position.ceil()].map(|at| sorted[at as usize]);
        below + (above - below) * position.fract()
    }))
}

/// The median, and the median distance from it.
pub fn median_and_deviation(values: &[f64]) -> Option<(f64, f64)> {
    let [median] = quantiles(values, [0.5])?;
    let distances: Vec<_> = values.iter().map(|value| (value - median).abs()).collect();
    Some((median, quantiles(&distances, [0.5])?[0]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outlier_moves_neither_median_nor_spread() {
        let timing = Timing::of(&[110, 90, 100_000, 100, 80].map(Nanos)).unwrap();
        assert_eq!(timing, Timing { median: Nanos(100), spread: 0.1, samples: 5 });
    }

    #[test]
    fn short_series_work() {
        assert_eq!(Timing::of(&[]), None);
        assert_eq!(Timing::of(&[Nanos(7)]).unwrap().spread, 0.0);
        assert_eq!(Timing::of(&[Nanos(10), Nanos(20)]).unwrap().median, Nanos(15));
    }
}
