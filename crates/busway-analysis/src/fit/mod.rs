//! Whether a model fits, and how fast it is as it spills. Every speed here is a prediction.

mod calibration;
mod memory;
mod settings;
mod speed;
mod system;

use busway_data::{Bytes, llm::Llm, platforms::Platform};
use serde::Serialize;

pub use calibration::{ImplausibleSpeeds, Measured, measured_in};
pub use memory::{Cache, Placement};
pub use settings::Settings;
use speed::Speed;
pub use speed::{Calibration, DISK_RATE, Point, Resource};
pub use system::{Assumption, Overrides, SystemSpec};

pub struct FitRequest<'a> {
    pub system: &'a SystemSpec,
    pub cache: Cache,
    pub measured: &'a [Measured],
    pub platforms: &'a [Platform],
}

#[derive(Debug, Clone, PartialEq)]
pub struct Fit {
    pub fits: bool,
    pub model: Llm,
    pub machine: SystemSpec,
    pub context: u64,
    pub parallel: u64,
    /// These three are the VRAM that the whole model would need.
    pub weights_bytes: Bytes,
    pub kv_cache_bytes: Bytes,
    pub overhead_bytes: Bytes,
    /// The largest placement that fits. `spilled_bytes` are the weights that it leaves on the host.
    pub best: Point,
    pub spilled_bytes: Bytes,
    pub settings: Settings,
    pub longest_context: Option<u64>,
    pub largest_quantisation: Option<Quantisation>,
    /// A point for each number of GPU layers, from none to all.
    pub curve: Vec<Point>,
    /// A point for each number of layers whose experts are on the CPU.
    pub expert_curve: Vec<Point>,
    pub calibration: Option<Calibration>,
    pub projections: Vec<Projection>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Quantisation {
    pub name: &'static str,
    pub bytes: Bytes,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Projection {
    pub id: String,
    pub name: String,
    pub source: String,
    pub fits: bool,
    /// This is `None` if the model does not fit in unified memory, which has nowhere to spill to.
    pub best: Option<Point>,
    /// The decode speed at the highest and the lowest coherency overhead.
    pub decode_range: Option<[f64; 2]>,
}

/// The fit of each of a server's models.
#[derive(Debug, Clone, PartialEq)]
pub struct ModelList {
    pub machine: SystemSpec,
    pub context: u64,
    pub models: Vec<ModelFit>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ModelFit {
    pub name: String,
    pub fits: Option<bool>,
    pub bytes: Option<Bytes>,
    pub layers: Option<usize>,
    pub best: Option<Point>,
    pub error: Option<String>,
}

/// Fails if the measurements cannot be of this model.
pub fn fit(llm: &Llm, request: &FitRequest<'_>) -> Result<Fit, ImplausibleSpeeds> {
    let (&FitRequest { system, cache, measured, .. }, layers) = (request, llm.layers.len());
    let mut speed = Speed { llm, system, calibration: Calibration::NONE };
    let calibration =
        (!measured.is_empty()).then(|| calibration::calibrate(speed, measured)).transpose()?;
    speed.calibration = calibration.unwrap_or(Calibration::NONE);
    let at = |placement: Placement| speed.at(placement, placement.vram(llm, cache));
    let (whole, best) = (Placement::layers(layers), memory::best(llm, cache, system.vram.0));
    let blocks_with_experts =
        llm.layers.iter().position(|layer| layer.experts > 0).map_or(0, |first| layers - first);
    let expert_curve = llm
        .experts
        .iter()
        .flat_map(|_| 0..=blocks_with_experts)
        .map(|cpu_experts| at(Placement { cpu_experts, ..whole }));
    Ok(Fit {
        fits: best == whole,
        model: llm.clone(),
        machine: system.clone(),
        context: cache.context,
        parallel: cache.parallel,
        weights_bytes: Bytes(whole.weights(llm)),
        kv_cache_bytes: Bytes(whole.cache(llm, cache)),
        overhead_bytes: Bytes(memory::overhead(llm)),
        best: at(best),
        spilled_bytes: Bytes(whole.weights(llm) - best.weights(llm)),
        settings: Settings::new(llm, cache, system.vram.0, best),
        longest_context: memory::longest_context(llm, cache, system.vram.0),
        largest_quantisation: memory::largest_quantisation(llm, cache, system.vram.0)
            .map(|(name, bytes)| Quantisation { name, bytes: Bytes(bytes) }),
        curve: (0..=layers).map(Placement::layers).map(at).collect(),
        expert_curve: expert_curve.collect(),
        calibration,
        projections: request
            .platforms
            .iter()
            .map(|platform| project(speed, cache, platform))
            .collect(),
    })
}

/// Experts are not placed separately here, because Ollama offloads whole layers.
pub fn fit_all(
    models: Vec<(String, Result<Llm, String>)>,
    system: &SystemSpec,
    cache: Cache,
) -> ModelList {
    let entry = |(name, llm): (String, Result<Llm, String>)| {
        let (error, llm) = (llm.as_ref().err().cloned(), llm.as_ref().ok());
        let best = llm.map(|llm| {
            let placement = Placement::layers(memory::most_layers(llm, cache, system.vram.0));
            Speed { llm, system, calibration: Calibration::NONE }
                .at(placement, placement.vram(llm, cache))
        });
        let layers = llm.map(|llm| llm.layers.len());
        ModelFit {
            name,
            fits: best.map(|best| Some(best.gpu_layers) == layers),
            bytes: llm.map(|llm| llm.bytes),
            layers,
            best,
            error,
        }
    };
    ModelList {
        machine: system.clone(),
        context: cache.context,
        models: models.into_iter().map(entry).collect(),
    }
}

fn project(here: Speed<'_>, cache: Cache, platform: &Platform) -> Projection {
    let (llm, system) = (here.llm, &here.system.on(platform));
    // A calibration on this machine does not apply to another machine's chips.
    let calibration =
        if platform.vram_rate.is_some() { Calibration::NONE } else { here.calibration };
    let placement = memory::best(llm, cache, system.vram.0);
    let (fits, mut point) = (
        placement == Placement::layers(llm.layers.len()),
        Speed { llm, system, calibration }.at(placement, placement.vram(llm, cache)),
    );
    if platform.keeps_weights {
        (point.load_ns, point.cold_load_ns) = (0, 0);
    }
    let best = (fits || !system.is_unified).then_some(point);
    let range = |([least, most], best): ([f64; 2], Point)| {
        [most, least].map(|cost| best.decode_tok_per_s / (1.0 + cost))
    };
    Projection {
        id: platform.id.clone(),
        name: platform.name.clone(),
        source: platform.source.clone(),
        fits,
        best,
        decode_range: platform.coherency_cost.zip(best).map(range),
    }
}
