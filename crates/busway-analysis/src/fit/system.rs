//! The memory sizes and bandwidths that a fit is predicted for.

use busway_data::{
    Bytes, Link, Rate, cases, cost::pinned_rate_on, machine::Machine, platforms::Platform,
};
use serde::Serialize;

use crate::path::Path;

/// The FLOP that prefill reaches per byte of peak VRAM bandwidth. Cards lie between 50 and 180.
const FLOP_PER_BYTE: f64 = 80.0;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct SystemSpec {
    pub gpu: Option<String>,
    #[serde(rename = "free_vram_bytes")]
    pub vram: Bytes,
    /// The peak bandwidth, from the specification.
    #[serde(rename = "vram_gb_per_s")]
    pub vram_rate: Rate,
    #[serde(rename = "ram_gb_per_s")]
    pub ram_rate: Rate,
    /// The throughput of pinned H2D copies.
    #[serde(rename = "link_gb_per_s")]
    pub link_rate: Rate,
    pub tflop_per_s: f64,
    pub is_wsl2: bool,
    #[serde(skip)]
    pub is_unified: bool,
    #[serde(skip)]
    pub assumed: Vec<Assumption>,
}

/// A default that stands in for a bandwidth that was neither given nor found.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Assumption {
    VramRate(Rate),
    RamRate(Rate),
    LinkRate(Rate),
}

/// Values from the command line, which override the machine's.
#[derive(Debug, Clone, Copy, Default)]
pub struct Overrides {
    pub vram: Option<Bytes>,
    pub vram_rate: Option<Rate>,
    pub ram_rate: Option<Rate>,
    pub link: Option<Link>,
}

impl SystemSpec {
    /// With several GPUs, memory is summed. They run one after another, so the slowest one's
    /// bandwidths apply.
    pub fn new(machine: &Machine, given: Overrides) -> Self {
        let (gpus, mut assumed) = (&machine.gpus, Vec::new());
        let slowest = |rate_of: &dyn Fn(&busway_data::machine::Gpu) -> Option<Rate>| {
            gpus.iter()
                .filter_map(rate_of)
                .filter(|rate| rate.0 > 0.0)
                .min_by(|a, b| a.0.total_cmp(&b.0))
        };
        let mut or_assume =
            |rate: Option<Rate>, usual: Rate, assumption: fn(Rate) -> Assumption| {
                rate.unwrap_or_else(|| {
                    assumed.push(assumption(usual));
                    usual
                })
            };
        let of_vram = slowest(&|gpu| Some(gpu.memory_bus?.rate()));
        let vram_rate = or_assume(given.vram_rate.or(of_vram), Rate(448.0), Assumption::VramRate);
        // A copy reads and writes each byte.
        let of_ram = machine.rate(cases::HOST_COPY, None).map(|rate| Rate(2.0 * rate.0));
        let ram_rate = or_assume(given.ram_rate.or(of_ram), Rate(51.2), Assumption::RamRate);
        let of_link = slowest(&|gpu| {
            let best = || Path::of(gpu, &machine.host).ceiling.or(gpu.driver_view?.best);
            machine.rate(cases::UP_PINNED, Some(gpu.index)).or_else(|| best().map(pinned_rate_on))
        });
        let usual_link = pinned_rate_on(Link::ASSUMED);
        let link_rate =
            or_assume(given.link.map(pinned_rate_on).or(of_link), usual_link, Assumption::LinkRate);
        let free = gpus.iter().filter_map(|gpu| gpu.free_memory.or(gpu.memory)).sum();
        Self {
            gpu: gpus.first().filter(|_| given.vram.is_none()).and_then(|gpu| gpu.name.clone()),
            vram: given.vram.unwrap_or(free),
            vram_rate,
            ram_rate,
            link_rate,
            tflop_per_s: FLOP_PER_BYTE * vram_rate.0 / 1e3,
            is_wsl2: machine.host.is_wsl2,
            is_unified: false,
            assumed,
        }
    }

    pub fn on(&self, platform: &Platform) -> Self {
        let gained = |rate: Rate, gain: Option<f64>| Rate(rate.0 * gain.unwrap_or(1.0));
        Self {
            vram: platform.vram_gib.map_or(self.vram, |gib| Bytes(gib << 30)),
            vram_rate: platform.vram_rate.unwrap_or(gained(self.vram_rate, platform.vram_gain)),
            ram_rate: platform.ram_rate.unwrap_or(gained(self.ram_rate, platform.ram_gain)),
            link_rate: platform.link_rate.unwrap_or(self.link_rate),
            tflop_per_s: platform
                .vram_rate
                .map_or(self.tflop_per_s, |rate| FLOP_PER_BYTE * rate.0 / 1e3),
            is_unified: platform.is_unified,
            ..self.clone()
        }
    }
}
