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
                "{memory} memory does not avoid PCIe transfers: it takes {loss:.1}× as long as pinned copies."
            )
        };
        match *self {
            Self::KeepResident { size, gain } => format!("Keep data on the GPU between steps. At {size}², that is {gain:.1}× as fast as a round trip."),
            Self::UseRun { gain } => format!("Speed up the copies that remain, with no change to the program: {gain:.1}× for that round trip."),
            Self::OverlapTiles { with_pipeline, gain } => {
                let method = if with_pipeline { "busway's Pipeline" } else { "pinned memory on two streams" };
                format!("If you can change the code, copy tiles while others compute: {gain:.1}× with {method}.")
            }
            Self::AvoidZeroCopy { loss } => still_copies("Zero-copy", loss),
            Self::AvoidManaged { loss } => still_copies("Managed", loss),
            Self::SmallProductsOnCpu { size } => format!("A single {size}² matrix product is faster on the CPU than on the GPU with its copies."),
            Self::LightWorkInPlace => "Run light work where its data already is. A sum is faster on the GPU, but slower once its copies count.".to_owned(),
            Self::Prefetch { from: [a, b], to: [c, d], max_saving } => format!(
                "Prepare the next batch while this one computes. At CPU:GPU time ratios from {a}:{b} to {c}:{d}, that saves up to {}. Outside that range, speed up the slower side.",
                percent(max_saving)
            ),
            Self::PinCores { ref best, .. } => {
                let [free, pinned] = [best.free, best.pinned].map(|times| 100.0 * times.variation);
                let load = if best.has_neighbour { "beside a busy neighbour" } else { "on a quiet machine" };
                format!("Give the job cores of its own, and keep others off them. The jitter of {} time {load} falls from {free:.2}% to {pinned:.2}%.", best.work)
            }
            Self::NoPinning => "Pinning threads to cores did not significantly reduce jitter here.".to_owned(),
            Self::MoreLayers { layers, gain } => format!("More layers fit the GPU than Ollama put there: with {layers}, decode is {gain:.1}× as fast."),
            Self::NoGpu => "The server ran the model on the CPU alone. See its log for why it uses no GPU.".to_owned(),
            Self::Spill { share } => format!("{} of the model has spilled from VRAM, and runs on the CPU. Use a smaller quantisation or context.", percent(share)),
            Self::BatchRequests { requests, gain } => format!("Send requests together: {requests} at once give {gain:.1}× the throughput."),
            Self::EnableParallel { requests, .. } => format!("{requests} requests at once give no more throughput than one. The server may be handling them one at a time."),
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
