//! Summaries of repeated timings.

use serde::{Deserialize, Serialize};

use crate::Nanos;

/// A speed-up below this ratio is not reported as a gain.
pub const CLEAR_GAIN: f64 = 1.1;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    #[serde(rename = "median_ns")]
    pub median: Nanos,
    /// Half the interquartile range, as a share of the median. One stall does not move it.
    pub spread: f64,
    pub samples: usize,
}

impl Timing {
    /// The median in nanoseconds. It is at least one, so that it can be a divisor.
    pub fn nanos(self) -> f64 {
        self.median.0.max(1) as f64
    }

    pub fn per_second(self) -> f64 {
        1e9 / self.nanos()
    }

    /// Gives `None` if there are no samples.
    pub fn of(samples: &[Nanos]) -> Option<Self> {
        let times: Vec<_> = samples.iter().map(|time| time.0 as f64).collect();
        let [low, median, high] = quantiles(&times, [0.25, 0.5, 0.75])?;
        let spread = (high - low) / 2.0 / median.max(1.0);
        Some(Self { median: Nanos(median.round() as u64), spread, samples: samples.len() })
    }
}

/// Interpolates linearly between neighbouring values. Gives `None` if there are none.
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

/// The median and the median absolute deviation.
pub fn median_and_deviation(values: &[f64]) -> Option<(f64, f64)> {
    let [median] = quantiles(values, [0.5])?;
    let distances: Vec<_> = values.iter().map(|value| (value - median).abs()).collect();
    Some((median, quantiles(&distances, [0.5])?[0]))
}

/// The coefficient of variation, or zero with fewer than two values.
pub fn variation(values: &[f64]) -> f64 {
    let (count, mean) = (values.len() as f64, values.iter().sum::<f64>() / values.len() as f64);
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    if values.len() < 2 || mean == 0.0 { 0.0 } else { (squares / (count - 1.0)).sqrt() / mean }
}

/// The two-sided p-value of a sign test.
pub fn sign_test(positives: usize, negatives: usize) -> f64 {
    let count = (positives + negatives) as f64;
    // The terms are built in logarithms, since 0.5 to a large power underflows.
    let probabilities =
        (0..=positives.min(negatives)).scan(-count * 2f64.ln(), |log_probability, fewer| {
            let own = *log_probability;
            *log_probability += ((count - fewer as f64) / (fewer as f64 + 1.0)).ln();
            Some(own.exp())
        });
    (2.0 * probabilities.sum::<f64>()).min(1.0)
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
    fn variation_and_the_sign_test_match_the_textbook() {
        assert_eq!(
            [variation(&[9.0, 10.0, 11.0]), variation(&[5.0]), variation(&[])],
            [0.1, 0.0, 0.0]
        );
        assert!(
            (sign_test(8, 2) - 112.0 / 1024.0).abs() < 1e-12 && sign_test(2, 8) == sign_test(8, 2)
        );
        assert_eq!([sign_test(0, 0), sign_test(2000, 2000)], [1.0; 2]);
    }

    #[test]
    fn short_series_work() {
        assert_eq!(Timing::of(&[]), None);
        assert_eq!(Timing::of(&[Nanos(7)]).unwrap().spread, 0.0);
        assert_eq!(Timing::of(&[Nanos(10), Nanos(20)]).unwrap().median, Nanos(15));
    }
}
