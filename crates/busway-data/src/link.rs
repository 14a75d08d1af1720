//! The arithmetic of PCIe links and memory buses.

use std::{fmt, ops::RangeInclusive};

use serde::{Deserialize, Serialize};

use crate::{Bytes, Rate};

/// Each generation's GT/s, and its encoding as data bits and total bits.
const GENERATIONS: [(f64, u32, u32); 6] = [
    (2.5, 8, 10),
    (5.0, 8, 10),
    (8.0, 128, 130),
    (16.0, 128, 130),
    (32.0, 128, 130),
    (64.0, 236, 256),
];

const WIDTHS: [u8; 7] = [1, 2, 4, 8, 12, 16, 32];

/// A PCIe generation and a number of lanes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "LinkFields", into = "LinkFields")]
pub struct Link {
    generation: u8,
    width: u8,
}

#[derive(Serialize, Deserialize)]
struct LinkFields {
    #[serde(rename = "gen")]
    generation: u8,
    width: u8,
    #[serde(skip_deserializing)]
    gb_per_s: f64,
}

impl Link {
    /// The share of the line rate that pinned copies reach on a healthy link.
    pub const HEALTHY: RangeInclusive<f64> = 0.75..=0.90;
    /// A pinned copy below this share of the line rate points to a problem.
    pub const SLOW_SHARE: f64 = 0.60;
    /// The time of a shorter copy is dominated by latency, so it does not show the link's
    /// bandwidth.
    pub const MIN_SATURATING_COPY: Bytes = Bytes(4 << 20);
    /// The link that predictions use when the input shows none.
    pub const ASSUMED: Self = Self { generation: 4, width: 16 };
    pub const FASTEST: Self = Self { generation: GENERATIONS.len() as u8, width: 16 };

    pub fn new(generation: u8, width: u8) -> Option<Self> {
        let exists =
            (1..=GENERATIONS.len()).contains(&generation.into()) && WIDTHS.contains(&width);
        exists.then_some(Self { generation, width })
    }

    /// The generation that signals at this many gigatransfers a second.
    pub fn generation_at(gigatransfers: f64) -> Option<u8> {
        GENERATIONS
            .iter()
            .position(|generation| generation.0 == gigatransfers)
            .map(|index| index as u8 + 1)
    }

    pub fn generation(self) -> u8 {
        self.generation
    }

    pub fn width(self) -> u8 {
        self.width
    }

    /// The best link that two ends can train to.
    pub fn with(self, other: Self) -> Self {
        Self {
            generation: self.generation.min(other.generation),
            width: self.width.min(other.width),
        }
    }

    pub fn is_at_least(self, other: Self) -> bool {
        self.with(other) == other
    }

    /// The line rate, each way.
    pub fn rate(self) -> Rate {
        let (gigatransfers, data, total) = GENERATIONS[usize::from(self.generation) - 1];
        Rate(gigatransfers * f64::from(self.width) * f64::from(data) / f64::from(total) / 8.0)
    }

    /// The bidirectional bandwidth as vendors advertise it, which doubles with each generation.
    pub fn advertised_gb_per_s(self) -> f64 {
        f64::from(self.width) * f64::powi(2.0, i32::from(self.generation) - 2)
    }

    pub fn formula(self) -> String {
        let (gigatransfers, data, total) = GENERATIONS[usize::from(self.generation) - 1];
        format!("{gigatransfers} GT/s × {} lanes × {data}/{total} ÷ 8", self.width)
    }

    pub fn share_of(self, rate: Rate) -> f64 {
        rate.0 / self.rate().0
    }

    /// The range of throughput that pinned copies should reach.
    pub fn healthy_rates(self) -> [Rate; 2] {
        [Self::HEALTHY.start(), Self::HEALTHY.end()].map(|share| Rate(share * self.rate().0))
    }

    /// The slower links on which `rate` would be healthy, changing only the generation or only the
    /// width.
    pub fn slower_matching(self, rate: Rate) -> Vec<Self> {
        let slower = (1..self.generation).map(|generation| Self { generation, ..self });
        let narrower = [1, 2, 4, 8]
            .into_iter()
            .filter(|&width| width < self.width)
            .map(|width| Self { width, ..self });
        slower.chain(narrower).filter(|link| (0.7..0.95).contains(&link.share_of(rate))).collect()
    }

    /// DCGM's limit: 8 replays a minute on Gen3 x16, and in proportion on other links.
    pub fn allowed_replays_per_minute(self) -> f64 {
        (8.0 * self.rate().0 / Self { generation: 3, width: 16 }.rate().0).max(1.0)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gen{} x{}", self.generation, self.width)
    }
}

impl TryFrom<LinkFields> for Link {
    type Error = String;

    fn try_from(LinkFields { generation, width, .. }: LinkFields) -> Result<Self, String> {
        Self::new(generation, width)
            .ok_or_else(|| format!("there is no PCIe link Gen{generation} x{width}"))
    }
}

impl From<Link> for LinkFields {
    fn from(link: Link) -> Self {
        Self {
            generation: link.generation,
            width: link.width,
            gb_per_s: (link.rate().0 * 100.0).round() / 100.0,
        }
    }
}

/// Millions of transfers a second on each pin of a memory bus.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Transfers(pub f64);

impl Transfers {
    /// The clock that CUDA and nvidia-smi report carries two transfers a cycle.
    pub fn at_megahertz(clock: f64) -> Self {
        Self(2.0 * clock)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct MemoryBus {
    #[serde(rename = "megatransfers_per_s")]
    pub transfers: Transfers,
    pub bits: u32,
}

impl MemoryBus {
    pub fn rate(self) -> Rate {
        Rate(self.transfers.0 * f64::from(self.bits) / 8.0 / 1000.0)
    }

    pub fn formula(self) -> String {
        format!("{:.0} MHz × 2 × {} bits ÷ 8", self.transfers.0 / 2.0, self.bits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_have_the_published_bandwidth() {
        let lane = |generation| (Link::new(generation, 1).unwrap().rate().0 * 1000.0).round();
        assert_eq!([1, 2, 3, 4, 5, 6].map(lane), [250.0, 500.0, 985.0, 1969.0, 3938.0, 7375.0]);
        assert_eq!(
            [Link::new(0, 16), Link::new(7, 16), Link::new(3, 0), Link::new(3, 3)],
            [None; 4]
        );
    }

    #[test]
    fn memory_moves_two_transfers_a_cycle() {
        let bus = MemoryBus { transfers: Transfers::at_megahertz(14_000.0), bits: 128 };
        assert_eq!(bus.rate(), Rate(448.0));
    }
}
