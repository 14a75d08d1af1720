//! `busway compare` of many machines: groups of like hardware, and the odd ones in each.

use std::{cmp::Reverse, collections::BTreeMap};

use busway_data::{Link, Rate, cases, machine::Machine, stats};
use serde::Serialize;

use crate::{
    Verdict,
    check::{GpuCheck, check},
    percent,
};

const WATCHED: [&str; 7] = [
    cases::UP_PINNED,
    cases::DOWN_PINNED,
    cases::UP_PAGEABLE,
    cases::DOWN_PAGEABLE,
    cases::DEVICE_READ,
    cases::ALL_UP,
    cases::ALL_DOWN,
];

/// An outlier is this far below the median, and this many median deviations.
const LEAST_SHORTFALL: f64 = 0.10;
const DEVIATIONS: f64 = 6.0;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Fleet {
    /// Largest first.
    pub groups: Vec<Group>,
    pub outliers: Vec<Outlier>,
    /// What could not be read, or only in part.
    pub unreadable: Vec<Unreadable>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Group {
    pub cpu: Option<String>,
    pub gpu: Option<String>,
    pub machines: usize,
    pub usual_gpus: usize,
    pub usual_link: Option<Link>,
    pub median_gb_per_s: BTreeMap<&'static str, Rate>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Outlier {
    pub file: String,
    /// Its place in `groups`.
    pub group: usize,
    pub gpu: Option<usize>,
    pub reason: String,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Unreadable {
    pub file: String,
    pub reason: String,
}

/// What is kept of a machine, so that a thousand take little memory.
pub struct Member {
    file: String,
    hardware: [Option<String>; 2],
    gpus: Vec<MemberGpu>,
    /// The first part of it that could not be read or measured.
    unchecked: Option<String>,
}

struct MemberGpu {
    index: usize,
    link: Option<Link>,
    fault: Option<String>,
    rates: [Option<Rate>; WATCHED.len()],
}

impl Member {
    pub fn new(file: String, machine: &Machine) -> Self {
        let gpu = |gpu: GpuCheck| MemberGpu {
            index: gpu.index,
            link: gpu.link,
            fault: (gpu.verdict == Verdict::Faulty).then_some(gpu.summary),
            rates: WATCHED.map(|case| machine.rate(case, Some(gpu.index))),
        };
        // The number of GPUs is left out, so that a machine which lost one stays among its kind.
        let hardware = [
            machine.host.cpu.clone(),
            commonest(machine.gpus.iter().filter_map(|gpu| gpu.name.clone())),
        ];
        let check = check(machine, None);
        let unchecked = check.unchecked().next();
        Self { file, hardware, unchecked, gpus: check.gpus.into_iter().map(gpu).collect() }
    }
}

/// On a tie the greatest, since faults take GPUs and lanes away.
fn commonest<T: Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0usize) += 1);
    counts.into_iter().max_by_key(|entry| entry.1).map(|entry| entry.0)
}

pub fn survey(members: &[Member], mut unreadable: Vec<Unreadable>) -> Fleet {
    unreadable.extend(members.iter().filter_map(|member| {
        Some(Unreadable { file: member.file.clone(), reason: member.unchecked.clone()? })
    }));
    let mut by_hardware: BTreeMap<_, Vec<_>> = BTreeMap::new();
    members.iter().for_each(|member| by_hardware.entry(&member.hardware).or_default().push(member));
    let mut kinds: Vec<_> = by_hardware.into_values().collect();
    kinds.sort_by_key(|members| Reverse(members.len()));
    let (groups, outliers): (_, Vec<_>) =
        kinds.iter().enumerate().map(|(index, members)| survey_group(index, members)).unzip();
    Fleet { groups, outliers: outliers.concat(), unreadable }
}

fn survey_group(group: usize, members: &[&Member]) -> (Group, Vec<Outlier>) {
    let gpus = || members.iter().flat_map(|member| &member.gpus);
    let usual_gpus = commonest(members.iter().map(|member| member.gpus.len())).unwrap_or(0);
    // A board may give its slots different links, so a GPU is held against those in the same place.
    let usual: Vec<_> = (0..usual_gpus)
        .map(|place| {
            let complete = members.iter().filter(|member| member.gpus.len() == usual_gpus);
            Usual::among(complete.map(|member| &member.gpus[place]))
        })
        .collect();
    let overall = Usual::among(gpus());

    let mut outliers = Vec::new();
    for member in members {
        let mut add =
            |gpu, reason| outliers.push(Outlier { file: member.file.clone(), group, gpu, reason });
        let is_complete = member.gpus.len() == usual_gpus;
        if !is_complete {
            add(
                None,
                format!("It has {} GPUs, where its group has {usual_gpus}.", member.gpus.len()),
            );
        }
        for (place, gpu) in member.gpus.iter().enumerate() {
            if let Some(reason) = if is_complete { &usual[place] } else { &overall }.shortfall(gpu)
            {
                add(Some(gpu.index), reason);
            }
        }
    }
    let [cpu, gpu] = members[0].hardware.clone();
    let medians = WATCHED
        .into_iter()
        .zip(overall.rates)
        .filter_map(|(case, rate)| Some((case, Rate(rate?.0))));
    (
        Group {
            cpu,
            gpu,
            machines: members.len(),
            usual_gpus,
            usual_link: overall.link,
            median_gb_per_s: medians.collect(),
        },
        outliers,
    )
}

struct Usual {
    link: Option<Link>,
    /// The median and the median deviation.
    rates: [Option<(f64, f64)>; WATCHED.len()],
}

impl Usual {
    fn among<'a>(gpus: impl Iterator<Item = &'a MemberGpu>) -> Self {
        let gpus: Vec<_> = gpus.collect();
        let rates = |case: usize| {
            gpus.iter().filter_map(|gpu| Some(gpu.rates[case]?.0)).collect::<Vec<_>>()
        };
        Self {
            link: commonest(gpus.iter().filter_map(|gpu| gpu.link)),
            rates: std::array::from_fn(|case| stats::median_and_deviation(&rates(case))),
        }
    }

    fn shortfall(&self, gpu: &MemberGpu) -> Option<String> {
        let lesser_link = || {
            let (link, usual) =
                gpu.link.zip(self.link).filter(|(link, usual)| link.rate() < usual.rate())?;
            Some(format!("Its link is {link}, where its group has {usual}."))
        };
        let slow_case = |case: usize| {
            let (rate, (median, deviation)) = gpu.rates[case].zip(self.rates[case])?;
            (median - rate.0 > (LEAST_SHORTFALL * median).max(DEVIATIONS * deviation)).then(|| {
                format!(
                    "{} is {rate}, {} of its group's {}.",
                    WATCHED[case],
                    percent(rate.0 / median),
                    Rate(median)
                )
            })
        };
        gpu.fault.clone().or_else(lesser_link).or_else(|| (0..WATCHED.len()).find_map(slow_case))
    }
}
