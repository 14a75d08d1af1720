//! What the experiments' times mean, and the advice that follows from them.

mod advice;
pub mod jitter;
pub mod llm;
pub mod matmul;
pub mod overlap;

use busway_data::{machine::Machine, measurement::Failure};

pub use advice::Advice;

use crate::bench::{Bench, bench};

#[derive(Debug, Clone, PartialEq)]
pub struct ExperimentResults {
    pub gpu: Option<String>,
    /// Only `bench all` includes the link benchmarks.
    pub link: Option<Bench>,
    pub matmul: Option<matmul::Matmul>,
    pub overlap: Vec<overlap::Row>,
    pub jitter: Option<jitter::Jitter>,
    pub llm: Option<llm::Llm>,
    pub advice: Vec<Advice>,
    pub failures: Vec<Failure>,
}

pub fn analyse(machine: &Machine, has_link: bool) -> ExperimentResults {
    let found = &machine.experiments;
    let gpu = machine.gpus.iter().find(|gpu| Some(gpu.index) == found.gpu);
    let mut results = ExperimentResults {
        gpu: gpu.and_then(|gpu| gpu.name.clone()),
        link: has_link.then(|| Bench { failures: Vec::new(), ..bench(machine) }),
        matmul: matmul::analyse(machine),
        overlap: found.overlap.iter().map(overlap::analyse).collect(),
        jitter: found.jitter.as_ref().map(jitter::analyse),
        llm: found.llm.as_ref().map(llm::analyse),
        advice: Vec::new(),
        failures: machine.failures.clone(),
    };
    results.advice = (results.matmul.iter().flat_map(advice::on_matmul))
        .chain(advice::on_overlap(&results.overlap))
        .chain(results.jitter.iter().map(advice::on_jitter))
        .chain(results.llm.iter().flat_map(advice::on_llm))
        .collect();
    results
}
