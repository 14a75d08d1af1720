//! `busway compare` of two machines: what differs, and what explains it.

use std::collections::BTreeMap;

use busway_data::{
    Bytes, Nanos, cases,
    machine::Machine,
    measurement::{Key, Measurement},
};
use serde::Serialize;

use crate::{
    Verdict,
    check::{GpuCheck, check},
};

/// Runs on one machine differ by this much.
const NOISE: f64 = 0.05;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Comparison {
    pub files: [String; 2],
    /// The answer, a sentence for each GPU that differs.
    pub explanation: Vec<String>,
    pub differences: Vec<Difference>,
    /// Cases that differ by more than their noise, largest change first.
    pub changes: Vec<Change>,
    pub unchanged_cases: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Difference {
    pub what: String,
    pub values: [Option<String>; 2],
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Change {
    #[serde(flatten)]
    pub key: Key,
    pub bytes: [Bytes; 2],
    #[serde(rename = "time_ns")]
    pub times: [Nanos; 2],
    /// The second machine's speed over the first's.
    pub ratio: f64,
}

pub fn compare(pair: [(&str, &Machine); 2]) -> Comparison {
    let (names, machines) = (pair.map(|side| side.0), pair.map(|side| side.1));
    let checks = machines.map(|machine| check(machine, None));
    let mut explanation = Vec::new();
    for (name, check) in names.iter().zip(&checks) {
        explanation.extend(
            check
                .unchecked()
                .map(|reason| format!("Only part of {name} can be compared. {reason}")),
        );
    }
    let checks = checks.map(|check| check.gpus);
    let mut differences = Vec::new();
    let mut note = |what: String, values: [Option<String>; 2]| {
        if values[0] != values[1] {
            differences.push(Difference { what, values });
        }
    };
    let text = |value: Option<usize>| value.map(|value| value.to_string());
    let hosts = machines.map(|machine| &machine.host);
    note("GPUs".into(), machines.map(|machine| text(Some(machine.gpus.len()))));
    note("CPU".into(), hosts.map(|host| host.cpu.clone()));
    note("usable cores".into(), hosts.map(|host| text(host.usable_cores)));
    note("NUMA nodes".into(), hosts.map(|host| text(host.numa_nodes)));
    note(
        "virtual machine".into(),
        hosts.map(|host| Some(if host.is_virtual { "yes" } else { "no" }.to_owned())),
    );
    note("kernel".into(), hosts.map(|host| host.kernel.clone()));
    note("driver".into(), hosts.map(|host| host.driver.clone()));

    if checks[0].len() != checks[1].len() {
        explanation.push(format!(
            "{} has {} GPUs, and {} has {}.",
            names[0],
            checks[0].len(),
            names[1],
            checks[1].len()
        ));
    }
    for (first, second) in checks[0].iter().zip(&checks[1]) {
        let (gpus, what) = ([first, second], |what| format!("GPU {}: {what}", first.index));
        note(what("model"), gpus.map(|gpu| gpu.name.clone()));
        note(what("link"), gpus.map(|gpu| gpu.link.map(|link| link.to_string())));
        note(
            what("IOMMU"),
            gpus.map(|gpu| gpu.gpu.iommu.map(|iommu| format!("{iommu:?}").to_lowercase())),
        );
        note(what("verdict"), gpus.map(|gpu| Some(gpu.verdict.id().to_owned())));
        explanation.extend(explain(names, machines, gpus));
    }

    // A GPU is matched with the one in the same place, whatever its number.
    let renumber = |index: usize| {
        Some(checks[0].get(checks[1].iter().position(|gpu| gpu.index == index)?)?.index)
    };
    let (first, second) = (largest_sizes(machines[0]), largest_sizes(machines[1]));
    let counterpart = |key: &Key| {
        let renumbered =
            |index: Option<usize>| index.map_or(Some(None), |index| renumber(index).map(Some));
        first.get(&Key { gpu: renumbered(key.gpu)?, peer: renumbered(key.peer)?, ..key.clone() })
    };
    let pairs: Vec<_> =
        second.iter().filter_map(|(key, &after)| Some([*counterpart(key)?, after])).collect();
    let mut changes: Vec<_> = pairs.iter().copied().filter_map(change).collect();
    changes.sort_by(|a, b| b.ratio.ln().abs().total_cmp(&a.ratio.ln().abs()));
    if explanation.is_empty() {
        explanation.push(match changes.first() {
            None if pairs.is_empty() => "The links and their verdicts agree. There are no measurements in common.".to_owned(),
            None => "The links and their rates agree.".to_owned(),
            Some(_) => "The links agree, so the differences below come from the host, the GPU itself or the software.".to_owned(),
        });
    }
    Comparison {
        files: names.map(str::to_owned),
        explanation,
        differences,
        unchanged_cases: pairs.len() - changes.len(),
        changes,
    }
}

fn largest_sizes(machine: &Machine) -> BTreeMap<&Key, &Measurement> {
    let mut by_size: Vec<_> = machine.measurements.iter().collect();
    by_size.sort_by_key(|measurement| measurement.bytes);
    by_size.into_iter().map(|measurement| (&measurement.key, measurement)).collect()
}

fn change(pair: [&Measurement; 2]) -> Option<Change> {
    let ratio = pair[1].rate()?.0 / pair[0].rate()?.0;
    let noise = NOISE.max(2.0 * (pair[0].timing().spread + pair[1].timing().spread));
    (ratio.ln().abs() > noise.ln_1p()).then(|| Change {
        key: pair[0].key.clone(),
        bytes: pair.map(|side| side.bytes),
        times: pair.map(Measurement::time),
        ratio,
    })
}

fn explain(names: [&str; 2], machines: [&Machine; 2], gpus: [&GpuCheck; 2]) -> Option<String> {
    let mut parts = Vec::new();
    let rates = |case| {
        Some([
            machines[0].rate(case, Some(gpus[0].index))?,
            machines[1].rate(case, Some(gpus[1].index))?,
        ])
    };
    let differing = [("uploads", cases::UP_PINNED), ("downloads", cases::DOWN_PINNED)]
        .into_iter()
        .find_map(|(what, case)| {
            Some((what, rates(case).filter(|[a, b]| (b.0 / a.0).ln().abs() > 2.0 * NOISE)?))
        });
    if let Some((what, [first, second])) = differing {
        parts.push(format!(
            "Pinned {what} reach {second} in {}, {:.2}× the {first} in {}.",
            names[1],
            second.0 / first.0,
            names[0]
        ));
    }
    match gpus[0].link.zip(gpus[1].link) {
        Some((first, second)) if first != second => {
            parts.push(format!(
                "The link is {second} in {}, and {first} in {}: {:.2}× the line rate.",
                names[1],
                names[0],
                second.rate().0 / first.rate().0
            ));
        }
        Some((link, _)) if !parts.is_empty() => parts.push(format!("Both links are {link}.")),
        _ => {}
    }
    for side in 0..2 {
        let is_own = |id| gpus[1 - side].findings.iter().all(|other| other.id != id);
        let own = gpus[side]
            .findings
            .iter()
            .find(|finding| finding.verdict != Verdict::Healthy && is_own(finding.id));
        parts.extend(own.map(|finding| format!("Only in {}: {}", names[side], finding.headline)));
    }
    (!parts.is_empty()).then(|| format!("GPU {}: {}", gpus[0].index, parts.join(" ")))
}
