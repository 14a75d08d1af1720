//! The PCIe benchmarks. Each case fills its source, times the copy, and verifies the destination.
//!
//! Buffers are handled as raw [`Span`](memory::Span)s. Each outlives the case that uses it, and every
//! case waits for its stream before it returns: the `unsafe` blocks here rely on that.

pub mod error;
mod fixture;
mod latency;
mod managed;
pub mod memory;
mod peers;
mod runner;
mod sampling;
mod single_gpu;
mod small;

use busway::{cuda::PrimaryContext, host::Cpus};
use busway_data::machine::{Load, Machine};

use crate::{host, plan::Probe, probed_gpu::ProbedGpu};
use fixture::Fixture;
use runner::CaseRunner;

pub fn run(probe: &Probe<'_>, probed_gpus: &mut [ProbedGpu<'_>], machine: &mut Machine) {
    let runner = CaseRunner::new(probe, machine);
    let context = |probed: &ProbedGpu<'_>| {
        let context = match probed.gpu.load == Load::Idle || probe.loads_busy {
            true => PrimaryContext::retain(probed.device).map_err(Into::into),
            false => error::cannot_run(
                "another program is using the GPU; add --load-busy to measure anyway",
            ),
        };
        runner.or_fail_all_cases(probed.gpu.index, context)
    };
    let contexts: Vec<_> = probed_gpus.iter().map(context).collect();

    let host_share = host::available_memory(probe.root) / (4 + probed_gpus.len());
    let mut fixtures = Vec::new();
    for (probed, context) in probed_gpus.iter_mut().zip(&contexts) {
        let Some(context) = context else { continue };
        // The driver takes pinned memory from the node that the thread runs on.
        probed
            .node
            .map(|node| node.cpus.intersection(&Cpus::at_start()))
            .unwrap_or(Cpus::at_start())
            .confine_this_thread();
        let fixture =
            Fixture::new(probed.gpu.index, context, probe.plan.sizes, host_share, &runner);
        if let Some(fixture) = runner.or_fail_all_cases(probed.gpu.index, fixture) {
            single_gpu::run(&fixture, probed, &runner, fixtures.is_empty());
            fixtures.push(fixture);
        }
    }
    Cpus::at_start().confine_this_thread();
    peers::run(&fixtures, &runner);
}
