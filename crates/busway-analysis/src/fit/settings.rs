//! The server settings that give the best placement.

use busway_data::llm::Llm;

use super::memory::{self, Cache, Placement};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Settings {
    /// The value for llama.cpp's `-ngl`.
    pub llama_cpp_gpu_layers: usize,
    /// The value for llama.cpp's `--n-cpu-moe`.
    pub cpu_moe_layers: usize,
    /// The value for Ollama's `num_gpu`.
    pub ollama_gpu_layers: usize,
    pub cache: Cache,
}

impl Settings {
    pub(super) fn new(llm: &Llm, cache: Cache, vram: u64, best: Placement) -> Self {
        // 99 is the usual way to say all, and covers an output layer that the user did not count.
        let count =
            |layers: usize| if layers == llm.layers.len() { (layers + 1).max(99) } else { layers };
        // Some versions of Ollama offload the output layer last, and others first.
        let mut reordered = llm.clone();
        reordered.layers.rotate_left(1);
        let [one, other] = [llm, &reordered].map(|llm| memory::most_layers(llm, cache, vram));
        Self {
            llama_cpp_gpu_layers: count(best.gpu_layers),
            cpu_moe_layers: best.cpu_experts,
            ollama_gpu_layers: count(one.min(other)),
            cache,
        }
    }
}
