//! The cost of a copy: a fixed latency, and a time for each byte.

use serde::Serialize;

use crate::{Bytes, Link, Nanos, Rate};

/// The share of the line rate that pinned copies usually reach on a healthy link.
const PINNED_SHARE: f64 = 0.85;
const DMA_LATENCY: Nanos = Nanos(1_500);

/// The throughput of the driver's single-threaded staging of pageable memory.
pub const DRIVER_STAGING_RATE: Rate = Rate(10.0);

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct CostModel {
    #[serde(rename = "latency_ns")]
    pub latency: Nanos,
    #[serde(rename = "gb_per_s")]
    pub rate: Rate,
    /// The largest relative error over the points that it was fitted to.
    pub worst_error: f64,
}

impl CostModel {
    /// Fits by least squares on relative error, so that short and long copies weigh the same. Gives
    /// `None` unless the points show both a latency and a rate.
    pub fn fit(points: &[(Bytes, Nanos)]) -> Option<Self> {
        // Each point gives the equation latency × u + per_byte × v = 1.
        let terms = || {
            points.iter().map(|(bytes, time)| (1.0 / time.0 as f64, bytes.0 as f64 / time.0 as f64))
        };
        let sum = |term: fn(f64, f64) -> f64| terms().map(|(u, v)| term(u, v)).sum::<f64>();
        let (uu, uv, vv, u, v) =
            (sum(|u, _| u * u), sum(|u, v| u * v), sum(|_, v| v * v), sum(|u, _| u), sum(|_, v| v));
        let determinant = uu * vv - uv * uv;
        let (latency, per_byte) =
            ((u * vv - v * uv) / determinant, (v * uu - u * uv) / determinant);
        let worst_error =
            terms().map(|(u, v)| (latency * u + per_byte * v - 1.0).abs()).fold(0.0, f64::max);
        (points.len() >= 3 && latency >= 1.0 && per_byte > 0.0 && per_byte.is_finite()).then(|| {
            Self { latency: Nanos(latency.round() as u64), rate: Rate(1.0 / per_byte), worst_error }
        })
    }
}

/// The throughput that pinned copies usually reach on a link.
pub fn pinned_rate_on(link: Link) -> Rate {
    Rate(PINNED_SHARE * link.rate().0)
}

/// The nanoseconds that a pinned copy takes. The cap keeps a corrupt size from overflowing sums.
pub fn dma_time(bytes: u64, rate: Rate) -> i64 {
    (DMA_LATENCY.0 as f64 + bytes as f64 / rate.0).min(1e12) as i64
}

/// The size at which throughput first reaches half of its peak, interpolated on a logarithmic
/// scale. The points must be sorted by size.
pub fn half_rate_size(points: &[(Bytes, Nanos)]) -> Option<Bytes> {
    let rates: Vec<_> = points
        .iter()
        .filter_map(|&(bytes, time)| Some((bytes.0 as f64, bytes.per(time)?.0)))
        .collect();
    let half = rates.iter().map(|point| point.1).fold(0.0, f64::max) / 2.0;
    let reached = rates.iter().position(|point| point.1 >= half)?;
    let (below, above) = (rates[reached.checked_sub(1)?], rates[reached]);
    Some(Bytes((below.0 * (above.0 / below.0).powf((half - below.1) / (above.1 - below.1))) as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_cost_is_recovered() {
        let points: Vec<_> = (1..=15)
            .map(|step| 1u64 << (2 * step))
            .map(|bytes| (Bytes(bytes), Nanos(8000 + bytes / 50)))
            .collect();
        let model = CostModel::fit(&points).unwrap();
        assert_eq!((model.latency, model.rate.0.round()), (Nanos(8000), 50.0));
        assert!(model.worst_error < 0.001);
        assert!((380_000..420_000).contains(&half_rate_size(&points).unwrap().0));
    }

    #[test]
    fn too_few_points_give_no_model() {
        assert_eq!(CostModel::fit(&[(Bytes(4), Nanos(0)); 3]), None);
        assert_eq!(half_rate_size(&[(Bytes(4), Nanos(9))]), None);
    }
}
