//! One model's throughput at each placement and each level of concurrency.

use busway_data::experiments;
use serde::Serialize;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Llm {
    pub server: String,
    pub model: String,
    pub layers: Option<u32>,
    pub usual: Placement,
    /// The placement with the fewest GPU layers comes first.
    pub sweep: Vec<Placement>,
    pub concurrency: Vec<Concurrent>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Placement {
    #[serde(flatten)]
    pub times: experiments::Placement,
    pub vram_share: Option<f64>,
    pub prefill_tok_per_s: f64,
    pub decode_tok_per_s: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Concurrent {
    #[serde(flatten)]
    pub times: experiments::Concurrent,
    pub tok_per_s: f64,
}

pub fn analyse(found: &experiments::Llm) -> Llm {
    let placement = |times: &experiments::Placement| Placement {
        vram_share: times
            .bytes_in_vram
            .zip(times.bytes)
            .map(|(part, all)| part.0 as f64 / all.0.max(1) as f64),
        prefill_tok_per_s: times.prefill.per_second(),
        decode_tok_per_s: times.decode.per_second(),
        times: times.clone(),
    };
    let concurrent = |times: &experiments::Concurrent| Concurrent {
        tok_per_s: times.token.per_second(),
        times: times.clone(),
    };
    Llm {
        server: found.server.clone(),
        model: found.model.clone(),
        layers: found.layers,
        usual: placement(&found.usual),
        sweep: found.sweep.iter().map(placement).collect(),
        concurrency: found.concurrency.iter().map(concurrent).collect(),
    }
}
