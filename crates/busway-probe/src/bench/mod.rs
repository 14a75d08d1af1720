//! The link benchmarks. Each case fills its source, times the move, and checks the destination.
//!
//! Buffers are handled as raw [`Span`](memory::Span)s. Each outlives the case that uses it, and every
//! case waits for its stream before it returns: the `unsafe` blocks here rest on that.

mod latency;
mod log;
mod managed;
mod memory;
mod peers;
mod rig;
mod sampling;
mod small;
mod solo;

use busway::{cuda::PrimaryContext, host::Cpus};
use busway_data::machine::{Load, Machine};

use crate::{Probe, host, machine::Card};
use log::Log;
use rig::Rig;

pub fn run(probe: &Probe<'_>, cards: &mut [Card<'_>], machine: &mut Machine) {
    let log = Log::new(probe, machine);
    let context = |card: &Card<'_>| {
        let index = card.gpu.index;
        if card.gpu.load != Load::Idle && !probe.loads_busy {
            log.skip_gpu(
                index,
                "another program is using the GPU; add --load-busy to measure anyway",
            );
            return None;
        }
        PrimaryContext::retain(card.device)
            .inspect_err(|error| log.skip_gpu(index, &error.to_string()))
            .ok()
    };
    let contexts: Vec<_> = cards.iter().map(context).collect();

    let host_share = host::available_memory(probe.root) / (4 + cards.len());
    let mut rigs = Vec::new();
    for (card, context) in cards.iter_mut().zip(&contexts) {
        let Some(context) = context else { continue };
        // The driver takes pinned memory from the node that the thread runs on.
        card.node
            .map(|node| node.cpus.intersection(&Cpus::at_start()))
            .unwrap_or(Cpus::at_start())
            .confine_this_thread();
        match Rig::new(card.gpu.index, context, probe.plan.sizes, host_share, &log) {
            Ok(rig) => {
                solo::run(&rig, card, &log, rigs.is_empty());
                rigs.push(rig);
            }
            Err(error) => log.skip_gpu(card.gpu.index, &error.to_string()),
        }
    }
    Cpus::at_start().confine_this_thread();
    peers::run(&rigs, &log);
}
