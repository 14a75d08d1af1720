//! Predicts the time per token. Each token reads the active weights once, wherever they are. Times
//! are in nanoseconds, which is bytes divided by GB/s.

use busway_data::{cost::DRIVER_STAGING_RATE, llm::Llm};
use serde::Serialize;

use super::{
    memory::{BATCH, Placement},
    system::SystemSpec,
};

/// The shares of peak memory bandwidth that llama.cpp reaches.
const GPU_EFFICIENCY: f64 = 0.9;
const CPU_EFFICIENCY: f64 = 0.64;
/// The fixed cost of one layer's kernels on the GPU. Expert routing doubles it.
const LAYER_NANOSECONDS: f64 = 40_000.0;
/// Prefill is less efficient with experts, since each gets only a few tokens at a time.
const EXPERT_EFFICIENCY: f64 = 0.25;
pub const DISK_RATE: f64 = 3.0;

/// Factors on the predicted times, fitted to measurements.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Calibration {
    pub gpu: f64,
    pub cpu: f64,
    pub prefill: f64,
    pub load: f64,
}

impl Calibration {
    pub const NONE: Self = Self { gpu: 1.0, cpu: 1.0, prefill: 1.0, load: 1.0 };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resource {
    Vram,
    Ram,
    Link,
    Compute,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Point {
    pub gpu_layers: usize,
    pub cpu_moe_layers: usize,
    pub vram_bytes: u64,
    pub fits: bool,
    /// The speeds with spilled layers computed on the CPU, as llama.cpp and Ollama do.
    pub decode_tok_per_s: f64,
    pub prefill_tok_per_s: f64,
    pub decode_bound_by: Resource,
    pub prefill_bound_by: Resource,
    /// The speeds with spilled weights prefetched over PCIe from pinned memory.
    pub streamed_decode_tok_per_s: f64,
    pub streamed_prefill_tok_per_s: f64,
    pub streamed_bound_by: Resource,
    /// The batch size from which compute takes longer than reading or streaming the weights.
    pub compute_bound_from_batch: u64,
    /// The load time from the page cache. `cold_load_ns` is from a disk.
    pub load_ns: u64,
    pub cold_load_ns: u64,
}

#[derive(Clone, Copy)]
pub struct Speed<'a> {
    pub llm: &'a Llm,
    pub system: &'a SystemSpec,
    pub calibration: Calibration,
}

impl Speed<'_> {
    /// The bytes that one token reads from VRAM and from host memory.
    fn active(&self, placement: Placement) -> [f64; 2] {
        let mut sides = [0.0; 2];
        for (layer, dense, experts) in placement.of(self.llm) {
            sides[usize::from(!dense)] += layer.dense as f64;
            sides[usize::from(!experts)] += layer.experts as f64 * self.llm.active_share();
        }
        sides
    }

    /// A token's time on the GPU, and on the CPU.
    pub fn decode(&self, placement: Placement) -> [f64; 2] {
        let ([on, off], routing) =
            (self.active(placement), if self.llm.experts.is_some() { 2.0 } else { 1.0 });
        let gpu = on / (GPU_EFFICIENCY * self.system.vram_rate.0)
            + routing * LAYER_NANOSECONDS * placement.gpu_layers as f64;
        [
            self.calibration.gpu * gpu,
            self.calibration.cpu * off / (CPU_EFFICIENCY * self.system.ram_rate.0),
        ]
    }

    pub fn at(&self, placement: Placement, vram_bytes: u64) -> Point {
        let (llm, system, whole) =
            (self.llm, self.system, Placement::layers(self.llm.layers.len()));
        let ([gpu, cpu], [resident, _]) = (self.decode(placement), self.decode(whole));
        let (on_gpu, link) = (placement.weights(llm) as f64, system.link_rate.0);
        let (spilled, streamed) =
            (whole.weights(llm) as f64 - on_gpu, self.active(placement)[1] / link);

        let flops =
            2.0 * 8.0 * self.active(whole)[0] / llm.bits_per_weight().max(f64::MIN_POSITIVE);
        let efficiency = if llm.experts.is_some() { EXPERT_EFFICIENCY } else { 1.0 };
        let compute = self.calibration.prefill * flops / (efficiency * system.tflop_per_s * 1e3);
        // During prefill, llama.cpp copies the spilled weights to the GPU and waits for them.
        let uploads =
            self.calibration.prefill * spilled / link.min(DRIVER_STAGING_RATE.0) / BATCH as f64;
        let load = self.calibration.load
            * if system.is_unified { 0.0 } else { on_gpu / link.min(DRIVER_STAGING_RATE.0) };
        let per_second = |time: f64| 1e9 / time.max(1.0);
        let longer = |first: (f64, Resource), second: (f64, Resource)| {
            if first.0 >= second.0 { first.1 } else { second.1 }
        };
        Point {
            gpu_layers: placement.gpu_layers,
            cpu_moe_layers: placement.cpu_experts,
            vram_bytes,
            fits: vram_bytes <= system.vram.0,
            decode_tok_per_s: per_second(gpu + cpu),
            prefill_tok_per_s: per_second(compute + uploads),
            decode_bound_by: longer((gpu, Resource::Vram), (cpu, Resource::Ram)),
            prefill_bound_by: longer((compute, Resource::Compute), (uploads, Resource::Link)),
            streamed_decode_tok_per_s: per_second(resident.max(streamed)),
            streamed_prefill_tok_per_s: per_second(compute.max(spilled / link / BATCH as f64)),
            streamed_bound_by: longer((resident, Resource::Vram), (streamed, Resource::Link)),
            // A large batch uses every expert.
            compute_bound_from_batch: ((on_gpu / (GPU_EFFICIENCY * system.vram_rate.0))
                .max(spilled / link)
                / compute)
                .ceil() as u64,
            load_ns: load as u64,
            cold_load_ns: load.max(llm.bytes.0 as f64 / DISK_RATE) as u64,
        }
    }
}
