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
        let mut sorted = samples.to_vec();
        sorted.sort_unstable();
        let last = sorted.len().checked_sub(1)?;
        let quantile = |share: f64| {
            let position = share * last as f64;
            let [below, above] =
                [position.floor(), position.ceil()].map(|at| sorted[at as usize].0 as f64);
            below + (above - below) * position.fract()
        };
        let median = quantile(0.5);
        let spread = (quantile(0.75) - quantile(0.25)) / 2.0 / median.max(1.0);
        Some(Self { median: Nanos(median.round() as u64), spread, samples: samples.len() })
    }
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
