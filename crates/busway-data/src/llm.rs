//! The properties of a language model that decide its size and speed.

use serde::Serialize;

use crate::Bytes;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Llm {
    pub name: String,
    /// The total size of all tensors.
    pub bytes: Bytes,
    pub parameters: u64,
    /// The layers in the order that they are offloaded to the GPU: the output layer, then the
    /// blocks from last to first. Other tensors, such as the embedding, stay on the host and are
    /// hardly read.
    #[serde(skip)]
    pub layers: Vec<Layer>,
    /// The number of experts that a token uses, and the number in all.
    pub experts: Option<[u32; 2]>,
    pub vocabulary: Option<u64>,
    pub longest_context: Option<u64>,
    /// What had to be assumed because the model's files do not say.
    #[serde(skip)]
    pub assumed: Vec<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Layer {
    /// Bytes that every token reads.
    pub dense: u64,
    /// Bytes of experts, of which a token reads only some.
    pub experts: u64,
    /// The number of values that the KV cache holds for each token.
    pub cached_values: u64,
    /// The most tokens that it caches, if it has a sliding window.
    pub window: Option<u64>,
}

impl Llm {
    /// These limits reject corrupt headers. No real model comes near them.
    pub const MAX_LAYERS: usize = 4096;
    pub const MAX_BYTES: u64 = 1 << 50;
    /// This assumes eight KV heads of dimension 128, for both keys and values.
    pub const DEFAULT_CACHED_VALUES: u64 = 2048;

    /// Estimates a model from its size alone. `layers` includes the output layer.
    pub fn of_size(bytes: Bytes, layers: usize, experts: Option<[u32; 2]>) -> Self {
        const BITS: f64 = 4.85;
        let (embedding, in_experts) = if experts.is_some() { (0.01, 0.95) } else { (0.05, 0.0) };
        let each = |share: f64| (share * bytes.0 as f64 / layers as f64) as u64;
        let layer = Layer {
            dense: each(1.0 - embedding - in_experts),
            experts: each(in_experts),
            cached_values: Self::DEFAULT_CACHED_VALUES,
            window: None,
        };
        let mut assumed = format!("equal layers, {BITS} bits per weight, 8 KV heads of 128");
        assumed.extend(experts.map(|_| ", 95% of the file in experts"));
        Self {
            name: format!("A model of {bytes}"),
            bytes,
            parameters: (8.0 * bytes.0 as f64 / BITS) as u64,
            layers: vec![layer; layers],
            experts,
            vocabulary: None,
            longest_context: None,
            assumed: vec![assumed],
        }
    }

    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes.0 as f64 / self.parameters.max(1) as f64
    }

    /// The share of the experts' bytes that one token reads.
    pub fn active_share(&self) -> f64 {
        self.experts.map_or(1.0, |[used, all]| f64::from(used) / f64::from(all))
    }
}
