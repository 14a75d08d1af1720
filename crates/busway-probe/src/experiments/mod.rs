//! Measures what PCIe copies cost real workloads. Each experiment verifies its output, and lists
//! what it could not run.
//!
//! Every step waits for its streams before its buffers are freed. The `unsafe` blocks here rely on
//! that.

mod gpu_context;
mod jitter;
mod matmul;
mod matrices;
mod overlap;
mod strategies;

use std::{cell::RefCell, path::Path};

use busway::cuda::{Device, PrimaryContext, Stream};
use busway_data::machine::{Load, Machine};

use crate::{
    bench::error::{CaseResult, cannot_run},
    plan::{Experiment, ExperimentPlan},
};
use gpu_context::{GpuContext, failure};

impl Experiment {
    fn id(self) -> &'static str {
        ["matmul", "overlap", "jitter"][self as usize]
    }
}

/// Runs the experiments on the first GPU of a machine that has just been probed.
pub fn experiment(plan: &ExperimentPlan<'_>, machine: &mut Machine) {
    let Some(&busway_data::machine::Gpu { index: gpu, load, .. }) = machine.gpus.first() else {
        return;
    };
    let mut run = || -> CaseResult {
        if matches!(load, Load::Held | Load::Working) && !plan.loads_busy {
            return cannot_run(
                "another program is using the GPU; add --load-busy to measure anyway",
            );
        }
        let context = PrimaryContext::retain(Device::get(gpu)?)?;
        let (_current, streams) =
            (context.enter()?, [Stream::new(&context)?, Stream::new(&context)?]);
        let gpu_context = GpuContext {
            gpu,
            context: &context,
            streams: streams.each_ref().map(Stream::handle),
            host_memory: crate::host::available_memory(Path::new("/")),
            progress: plan.progress,
            failures: RefCell::default(),
        };
        let results = &mut machine.experiments;
        results.gpu = Some(gpu);
        for &chosen in plan.chosen {
            gpu_context.attempt(chosen.id(), || match chosen {
                Experiment::Matmul => matmul::run(&gpu_context, plan.sizes, results),
                Experiment::Overlap => {
                    overlap::run(&gpu_context).map(|found| results.overlap = found)
                }
                Experiment::Jitter => {
                    jitter::run(&gpu_context).map(|found| results.jitter = Some(found))
                }
            });
        }
        machine.failures.append(&mut gpu_context.failures.borrow_mut());
        Ok(())
    };
    if let Err(case_error) = run() {
        machine
            .failures
            .extend(plan.chosen.iter().map(|chosen| failure(chosen.id(), gpu, case_error.clone())));
    }
}
