//! What the link costs real work. Each experiment checks its output, and lists what it could not run.
//!
//! Every step waits for its streams before its buffers go: the `unsafe` blocks here rest on that.

mod jitter;
mod lab;
mod matmul;
mod matrices;
mod overlap;
mod strategies;

use std::{cell::RefCell, path::Path};

use busway::cuda::{Device, PrimaryContext, Stream};
use busway_data::machine::{Load, Machine};

use crate::{
    bench::error::{Outcome, cannot},
    plan::{Experiment, Experimenting},
};
use lab::{Lab, failure};

impl Experiment {
    fn id(self) -> &'static str {
        ["matmul", "overlap", "jitter"][self as usize]
    }
}

/// Runs them on the first GPU of a machine that has just been probed.
pub fn experiment(plan: &Experimenting<'_>, machine: &mut Machine) {
    let Some(&busway_data::machine::Gpu { index: gpu, load, .. }) = machine.gpus.first() else {
        return;
    };
    let mut run = || -> Outcome {
        if matches!(load, Load::Held | Load::Working) && !plan.loads_busy {
            return cannot("another program is using the GPU; add --load-busy to measure anyway");
        }
        let context = PrimaryContext::retain(Device::get(gpu)?)?;
        let (_current, streams) =
            (context.enter()?, [Stream::new(&context)?, Stream::new(&context)?]);
        let lab = Lab {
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
            lab.attempt(chosen.id(), || match chosen {
                Experiment::Matmul => matmul::run(&lab, plan.sizes, results),
                Experiment::Overlap => overlap::run(&lab).map(|found| results.overlap = found),
                Experiment::Jitter => jitter::run(&lab).map(|found| results.jitter = Some(found)),
            });
        }
        machine.failures.append(&mut lab.failures.borrow_mut());
        Ok(())
    };
    if let Err(problem) = run() {
        machine
            .failures
            .extend(plan.chosen.iter().map(|chosen| failure(chosen.id(), gpu, problem.clone())));
    }
}
