//! Rates that depend on where the memory is, or on what the other GPUs do.

use busway_data::cases;

use super::{Finding, Subject, Verdict::Limited};

/// Most two-socket servers lose a little; below this share it is worth acting on.
const MUCH_SLOWER: f64 = 0.7;

pub fn find(subject: &Subject<'_>) -> Vec<Finding> {
    let numa =
        [cases::NUMA_UP, cases::NUMA_DOWN].into_iter().find_map(|case| far_node(subject, case));
    let shared = [(cases::ALL_UP, cases::UP_PINNED), (cases::ALL_DOWN, cases::DOWN_PINNED)];
    numa.into_iter()
        .chain(
            shared
                .into_iter()
                .find_map(|(together, alone)| shared_uplink(subject, together, alone)),
        )
        .collect()
}

fn far_node(subject: &Subject<'_>, case: &str) -> Option<Finding> {
    let measured = subject.machine.measured(case, Some(subject.gpu.index));
    let mut rates: Vec<_> =
        measured.filter_map(|found| Some((found.rate()?, found.key.node?))).collect();
    rates.sort_by(|a, b| a.0.0.total_cmp(&b.0.0));
    let (&(slow, far), &(fast, near)) = (rates.first()?, rates.last()?);
    (slow.0 < MUCH_SLOWER * fast.0).then(|| {
        let headline = format!(
            "Copies reach {fast} with memory on NUMA node {near}, but {slow} on node {far}."
        );
        Finding::new(
            "far-numa-node",
            Limited,
            headline,
            "A program that lands on the far node gets the lower rate.",
        )
        .fix("Keep it near", format!("numactl --cpunodebind={near} --membind={near} COMMAND"))
    })
}

fn shared_uplink(subject: &Subject<'_>, together: &str, alone: &str) -> Option<Finding> {
    let (together, alone) = (subject.rate(together)?, subject.rate(alone)?);
    (together.0 < MUCH_SLOWER * alone.0).then(|| {
        let top = |gpu: &busway_data::machine::Gpu| gpu.path.first().filter(|top| top.is_root).map(|top| top.address.clone());
        let root = top(subject.gpu).filter(|_| !subject.machine.host.is_virtual);
        let sharers = subject.machine.gpus.iter().filter(|gpu| root.is_some() && top(gpu) == root).count();
        let detail = match root {
            Some(root) if sharers > 1 => format!("{sharers} GPUs share the uplink into {root}. Give jobs that copy at the same time GPUs on different switches."),
            _ => "They share an uplink that cannot be seen, or the host's memory is the limit.".to_owned(),
        };
        let headline = format!("Copies reach {alone} alone, but {together} while the other GPUs copy.");
        Finding::new("shared-uplink", Limited, headline, detail).fix("See who shares", "nvidia-smi topo -m")
    })
}
