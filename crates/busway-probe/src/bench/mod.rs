//! The link benchmarks. Each case fills its source, times the move, and checks the destination.
//!
//! Buffers are handled as raw [`Span`](memory::Span)s. Each outlives the case that uses it, and every
//! case waits for its stream before it returns: the `unsafe` blocks here rest on that.

pub mod error;
mod latency;
mod log;
mod managed;
pub mod memory;
mod peers;
mod rig;
mod sampling;
mod small;
mod solo;

use busway::{cuda::PrimaryContext, host::Cpus};
use busway_data::machine::{Load, Machine};

use crate::{card::Card, host, plan::Probe};
use log::Log;
use rig::Rig;

pub fn run(probe: &Probe<'_>, cards: &mut [Card<'_>], machine: &mut Machine) {
    let log = Log::new(probe, machine);
    let context = |card: &Card<'_>| {
        let context = match card.gpu.load == Load::Idle || probe.loads_busy {
            true => PrimaryContext::retain(card.device).map_err(Into::into),
            false => {
                error::cannot("another program is using the GPU; add --load-busy to measure anyway")
            }
        };
        log.unless_gpu_fails(card.gpu.index, context)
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
        let rig = Rig::new(card.gpu.index, context, probe.plan.sizes, host_share, &log);
        if let Some(rig) = log.unless_gpu_fails(card.gpu.index, rig) {
            solo::run(&rig, card, &log, rigs.is_empty());
            rigs.push(rig);
        }
    }
    Cpus::at_start().confine_this_thread();
    peers::run(&rigs, &log);
}
