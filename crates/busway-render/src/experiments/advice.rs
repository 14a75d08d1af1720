//! The wording of the experiments' advice.

use busway_analysis::experiments::Advice;
use serde::Serialize;

use crate::{
    format::percent,
    json::{ToJson, object},
    message::Describe,
};

impl Describe for Advice {
    fn describe(&self) -> String {
        let still_copies = |memory: &str, loss: f64| {
            format!(
                "{memory} memory does not avoid the link: it takes {loss:.1}× as long as pinned copies."
            )
        };
        match *self {
            Self::KeepResident { size, gain } => format!("Keep data on the GPU between steps. At {size}², that is {gain:.1}× as fast as a round trip."),
            Self::UseRun { gain } => format!("Data that must cross goes faster with no change to the program: {gain:.1}× for that round trip."),
            Self::OverlapTiles { with_pipeline, gain } => {
                let method = if with_pipeline { "busway's Pipeline" } else { "pinned memory on two streams" };
                format!("If you can change the code, copy tiles while others compute: {gain:.1}× with {method}.")
            }
            Self::AvoidZeroCopy { loss } => still_copies("Zero-copy", loss),
            Self::AvoidManaged { loss } => still_copies("Managed", loss),
            Self::SmallProductsOnCpu { size } => format!("A lone product of {size}² is faster on the CPU than with its copies."),
            Self::LightWorkInPlace => "Leave light work where its data is. A sum is faster on the GPU, and loses with its copies.".to_owned(),
            Self::Prefetch { from: [a, b], to: [c, d], max_saving } => format!(
                "Prepare the next batch while this one computes. It pays from {a}:{b} to {c}:{d} of CPU to GPU time, by up to {}. Beyond that, speed up the slower side.",
                percent(max_saving)
            ),
            Self::PinCores { ref best, .. } => {
                let [free, pinned] = [best.free, best.pinned].map(|times| 100.0 * times.variation);
                let load = if best.has_neighbour { "beside a busy neighbour" } else { "on a quiet machine" };
                format!("Give the job cores of its own, and keep others off them. The variation of {} time {load} falls from {free:.2}% to {pinned:.2}%.", best.work)
            }
            Self::NoPinning => "Pinning to cores made no time significantly steadier here.".to_owned(),
            Self::MoreLayers { layers, gain } => format!("More layers fit the GPU than Ollama put there: {layers} decode {gain:.1}× as fast."),
            Self::NoGpu => "The server ran the model on the CPU alone. See its log for why it uses no GPU.".to_owned(),
            Self::Spill { share } => format!("{} of the model has spilled from VRAM, and runs on the CPU. Use a smaller quantisation or context.", percent(share)),
            Self::BatchRequests { requests, gain } => format!("Send requests together: {requests} at once give {gain:.1}× the tokens a second."),
            Self::EnableParallel { requests, .. } => format!("{requests} requests at once give no more than one does. The server may be taking them in turn."),
        }
    }
}

/// The line to type, for advice that has one.
pub fn command(advice: &Advice) -> Option<String> {
    Some(match advice {
        Advice::UseRun { .. } => "busway run -- python train.py".to_owned(),
        Advice::Prefetch { .. } => "for batch in busway.prefetch(loader):".to_owned(),
        Advice::PinCores { cpus, .. } => {
            // A saved file could hold any text, and the user will paste this into a shell.
            let cpus = cpus.replace(|c: char| !c.is_ascii_digit() && !",-".contains(c), "");
            format!("docker run --gpus all --cpuset-cpus {cpus} IMAGE")
        }
        Advice::MoreLayers { layers, .. } => format!("/set parameter num_gpu {layers}"),
        Advice::EnableParallel { is_ollama: true, .. } => {
            "OLLAMA_NUM_PARALLEL=4 ollama serve".to_owned()
        }
        Advice::EnableParallel { is_ollama: false, .. } => "llama-server --parallel 4".to_owned(),
        _ => return None,
    })
}

impl ToJson for Advice {
    fn to_json(&self) -> impl Serialize {
        object! { id: self.id(), text: self.describe(), command: command(self) }
    }
}
