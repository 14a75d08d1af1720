//! What the experiments recommend, with the figures that support it.

use busway_data::{experiments::Strategy, stats::CLEAR_GAIN};

use super::{
    jitter::{self, Effect, Jitter},
    llm::Llm,
    matmul::Matmul,
    overlap,
};

/// A `gain` or a `loss` is a ratio of times, and a `size` is the side of a square matrix.
#[derive(Debug, Clone, PartialEq)]
pub enum Advice {
    KeepResident {
        size: u32,
        gain: f64,
    },
    UseRun {
        gain: f64,
    },
    /// Overlapping tiles beats `busway run`, with `Pipeline` or else with two streams.
    OverlapTiles {
        with_pipeline: bool,
        gain: f64,
    },
    AvoidZeroCopy {
        loss: f64,
    },
    AvoidManaged {
        loss: f64,
    },
    SmallProductsOnCpu {
        size: u32,
    },
    LightWorkInPlace,
    /// Prefetching pays between these two ratios of CPU to GPU time.
    Prefetch {
        from: [u32; 2],
        to: [u32; 2],
        max_saving: f64,
    },
    /// `best` is the case whose jitter fell the most.
    PinCores {
        best: jitter::Row,
        cpus: String,
    },
    NoPinning,
    MoreLayers {
        layers: u32,
        gain: f64,
    },
    NoGpu,
    Spill {
        share: f64,
    },
    BatchRequests {
        requests: u32,
        gain: f64,
    },
    EnableParallel {
        requests: u32,
        is_ollama: bool,
    },
}

impl Advice {
    /// The stable name that the JSON uses.
    pub fn id(&self) -> &'static str {
        match self {
            Self::KeepResident { .. } => "resident",
            Self::UseRun { .. } => "run",
            Self::OverlapTiles { .. } => "tiles",
            Self::AvoidZeroCopy { .. } => "zero-copy",
            Self::AvoidManaged { .. } => "managed",
            Self::SmallProductsOnCpu { .. } => "small-on-cpu",
            Self::LightWorkInPlace => "light-work",
            Self::Prefetch { .. } => "overlap",
            Self::PinCores { .. } => "pin-cores",
            Self::NoPinning => "no-pinning",
            Self::MoreLayers { .. } => "more-layers",
            Self::NoGpu => "no-gpu",
            Self::Spill { .. } => "spill",
            Self::BatchRequests { .. } => "batch",
            Self::EnableParallel { .. } => "parallel",
        }
    }
}

pub fn on_matmul(matmul: &Matmul) -> impl Iterator<Item = Advice> {
    let row = matmul.typical();
    let gain = |strategy| row.gains.get(&strategy).map(|gain| gain.speed_up);
    let clear_gain = |strategy| gain(strategy).filter(|&gain| gain >= CLEAR_GAIN);
    let loss = |strategy| {
        Some(gain(Strategy::Pinned)? / gain(strategy)?).filter(|&loss| loss >= CLEAR_GAIN)
    };
    let tiles = [Strategy::Pipeline, Strategy::DoubleBuffered]
        .into_iter()
        .filter_map(|strategy| Some((clear_gain(strategy)?, strategy == Strategy::Pipeline)))
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .filter(|best| gain(Strategy::Engine).is_none_or(|engine| best.0 >= CLEAR_GAIN * engine));
    let largest_loser =
        matmul.products.iter().rfind(|row| row.beats_cpu().is_some_and(|wins| !wins[1]));
    let sum_wins = matmul.sum.as_ref().and_then(|sum| sum.beats_cpu());
    [
        clear_gain(Strategy::Resident)
            .map(|gain| Advice::KeepResident { size: row.times.size, gain }),
        clear_gain(Strategy::Engine).map(|gain| Advice::UseRun { gain }),
        tiles.map(|(gain, with_pipeline)| Advice::OverlapTiles { with_pipeline, gain }),
        loss(Strategy::ZeroCopy).map(|loss| Advice::AvoidZeroCopy { loss }),
        loss(Strategy::Managed).map(|loss| Advice::AvoidManaged { loss }),
        largest_loser.map(|row| Advice::SmallProductsOnCpu { size: row.times.size }),
        (sum_wins == Some([true, false])).then_some(Advice::LightWorkInPlace),
    ]
    .into_iter()
    .flatten()
}

pub fn on_overlap(rows: &[overlap::Row]) -> Option<Advice> {
    let saving = |row: &overlap::Row| row.interleaved_saving.max(row.double_buffered_saving);
    let paying: Vec<_> =
        rows.iter().filter(|row| 1.0 / (1.0 - saving(row)) >= CLEAR_GAIN).collect();
    Some(Advice::Prefetch {
        from: paying.first()?.times.ratio,
        to: paying.last()?.times.ratio,
        max_saving: paying.iter().map(|row| saving(row)).fold(0.0, f64::max),
    })
}

pub fn on_jitter(jitter: &Jitter) -> Advice {
    let steadier = jitter.rows.iter().filter(|row| row.pinning == Effect::Steadier);
    let gain = |row: &&jitter::Row| row.free.variation - row.pinned.variation;
    match steadier.filter(|row| gain(row) > 0.0).max_by(|a, b| gain(a).total_cmp(&gain(b))) {
        Some(best) => Advice::PinCores { best: best.clone(), cpus: jitter.pinned_cpus.clone() },
        None => Advice::NoPinning,
    }
}

pub fn on_llm(llm: &Llm) -> impl Iterator<Item = Advice> {
    on_placement(llm).into_iter().chain(on_concurrency(llm))
}

fn on_placement(llm: &Llm) -> Option<Advice> {
    let usual = &llm.usual;
    let fastest = llm.sweep.iter().max_by(|a, b| a.decode_tok_per_s.total_cmp(&b.decode_tok_per_s));
    let better = fastest.filter(|best| {
        best.vram_share > usual.vram_share
            && best.decode_tok_per_s >= CLEAR_GAIN * usual.decode_tok_per_s
    });
    let more_layers = better.and_then(|best| {
        let gain = best.decode_tok_per_s / usual.decode_tok_per_s;
        Some(Advice::MoreLayers { layers: best.times.gpu_layers?, gain })
    });
    more_layers.or(match usual.vram_share {
        Some(0.0) => Some(Advice::NoGpu),
        Some(share @ ..0.995) => Some(Advice::Spill { share: 1.0 - share }),
        _ => None,
    })
}

fn on_concurrency(llm: &Llm) -> Option<Advice> {
    let [alone, .., most] = &llm.concurrency[..] else { return None };
    let (gain, requests) = (most.tok_per_s / alone.tok_per_s, most.times.requests);
    Some(if gain >= CLEAR_GAIN {
        Advice::BatchRequests { requests, gain }
    } else {
        Advice::EnableParallel { requests, is_ollama: llm.server == "Ollama" }
    })
}
