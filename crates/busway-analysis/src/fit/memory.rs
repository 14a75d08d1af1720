//! How much VRAM a model needs, and how much of the model fits.

use busway_data::llm::{Layer, Llm};

const MIB: u64 = 1 << 20;
/// The number of prompt tokens that llama.cpp computes at a time.
pub const BATCH: u64 = 512;
/// This covers the CUDA context, cuBLAS and the activations of one batch.
const FIXED_OVERHEAD: u64 = 450 * MIB;
const DEFAULT_VOCABULARY: u64 = 128_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cache {
    /// The context length of each request, in tokens.
    pub context: u64,
    pub parallel: u64,
    /// The KV cache's type, as llama.cpp names it.
    pub kind: &'static str,
    pub bytes_per_value: f64,
}

impl Cache {
    pub const DEFAULT: Self =
        Self { context: 4096, parallel: 1, kind: "f16", bytes_per_value: 2.0 };
}

/// Which parts of a model are on the GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Placement {
    pub gpu_layers: usize,
    /// The number of leading blocks whose experts stay on the CPU, as with `--n-cpu-moe`.
    pub cpu_experts: usize,
}

impl Placement {
    pub fn layers(gpu_layers: usize) -> Self {
        Self { gpu_layers, cpu_experts: 0 }
    }

    /// Each layer, with whether its dense part and its experts are on the GPU.
    pub fn of(self, llm: &Llm) -> impl Iterator<Item = (&Layer, bool, bool)> {
        let with_experts = self.gpu_layers.min(llm.layers.len().saturating_sub(self.cpu_experts));
        llm.layers
            .iter()
            .enumerate()
            .map(move |(place, layer)| (layer, place < self.gpu_layers, place < with_experts))
    }

    pub fn weights(self, llm: &Llm) -> u64 {
        self.of(llm)
            .map(|(layer, dense, experts)| {
                u64::from(dense) * layer.dense + u64::from(experts) * layer.experts
            })
            .sum()
    }

    pub fn cache(self, llm: &Llm, cache: Cache) -> u64 {
        let bytes = |layer: &Layer| {
            let tokens = layer
                .window
                .map_or(cache.context, |window| cache.context.min(window.saturating_add(BATCH)));
            (tokens * cache.parallel) as f64 * layer.cached_values as f64 * cache.bytes_per_value
        };
        self.of(llm).filter(|layer| layer.1).map(|layer| bytes(layer.0)).sum::<f64>() as u64
    }

    pub fn vram(self, llm: &Llm, cache: Cache) -> u64 {
        let overhead = if self.gpu_layers == 0 { 0 } else { overhead(llm) };
        self.cache(llm, cache).saturating_add(self.weights(llm) + overhead)
    }
}

/// The overhead includes one batch's logits, in float32.
pub fn overhead(llm: &Llm) -> u64 {
    FIXED_OVERHEAD + 4 * BATCH * llm.vocabulary.unwrap_or(DEFAULT_VOCABULARY)
}

/// The most layers that fit.
pub fn most_layers(llm: &Llm, cache: Cache, vram: u64) -> usize {
    (0..=llm.layers.len())
        .rev()
        .find(|&layers| Placement::layers(layers).vram(llm, cache) <= vram)
        .unwrap_or(0)
}

/// The largest placement that fits. A mixture of experts offloads its experts to the CPU first.
pub fn best(llm: &Llm, cache: Cache, vram: u64) -> Placement {
    if llm.experts.is_none() {
        return Placement::layers(most_layers(llm, cache, vram));
    }
    let all = llm.layers.len();
    let experts_first = (0..all).map(|cpu_experts| Placement { gpu_layers: all, cpu_experts });
    let then_layers = (1..=all).rev().map(|gpu_layers| Placement { gpu_layers, cpu_experts: all });
    experts_first
        .chain(then_layers)
        .find(|placement| placement.vram(llm, cache) <= vram)
        .unwrap_or(Placement::layers(0))
}

/// The longest context that fits with the whole model on the GPU, in steps of 256 tokens, up to the
/// length that the model was trained on.
pub fn longest_context(llm: &Llm, cache: Cache, vram: u64) -> Option<u64> {
    let most = llm.longest_context.unwrap_or(1 << 20).min(1 << 24);
    let contexts: Vec<_> = (256..most).step_by(256).chain([most]).collect();
    let fits = |&context: &u64| {
        Placement::layers(llm.layers.len()).vram(llm, Cache { context, ..cache }) <= vram
    };
    Some(contexts[contexts.partition_point(fits).checked_sub(1)?])
}

/// The largest quantisation that fits entirely in VRAM, and its size.
pub fn largest_quantisation(llm: &Llm, cache: Cache, vram: u64) -> Option<(&'static str, u64)> {
    /// Bits per weight, as llama.cpp's quantisation mixes give them for an 8B model.
    const QUANTISATIONS: [(&str, f64); 9] = [
        ("F16", 16.0),
        ("Q8_0", 8.5),
        ("Q6_K", 6.56),
        ("Q5_K_M", 5.7),
        ("Q4_K_M", 4.89),
        ("IQ4_XS", 4.46),
        ("Q3_K_M", 4.0),
        ("IQ3_XXS", 3.25),
        ("IQ2_M", 2.93),
    ];
    let whole = Placement::layers(llm.layers.len());
    let free = vram.checked_sub(whole.vram(llm, cache) - whole.weights(llm))?;
    let scaled = |bytes: u64, bits: f64| (bytes as f64 * bits / llm.bits_per_weight()) as u64;
    let &(name, bits) =
        QUANTISATIONS.iter().find(|&&(_, bits)| scaled(whole.weights(llm), bits) <= free)?;
    Some((name, scaled(llm.bytes.0, bits)))
}
