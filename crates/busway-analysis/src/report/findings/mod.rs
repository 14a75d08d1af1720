//! What a trace shows to be worth fixing, each with what the fix would save.

mod contents;
mod copies;
mod kernels;
mod link;
mod others;

use std::{cmp::Reverse, collections::BTreeMap};

use busway_data::{
    Bytes, Count, Nanos, Rate,
    trace::{Activity, Framework, Name, Source, Trace},
};
use serde::Serialize;

use super::{
    Ceiling, Split, WhatIf,
    buffers::Bandwidths,
    totals::Copies,
    what_if::{Overlap, Trials},
};
use crate::Fix;

/// A smaller share of the span is not worth a change.
const LEAST_SAVING: f64 = 0.02;
const MOST_SITES: usize = 3;
/// A site that costs this many times less than the worst is not named.
const SLIGHT: i64 = 20;
/// These rest on how long the GPU's work takes, which counting leaves alone. The rest are about gaps
/// and overlaps, which it makes and undoes.
const SAFE_UNDER_COUNTERS: [&str; 7] = [
    "zero-copy",
    "device-memory",
    "pageable",
    "slow-link",
    "page-migration",
    "repeated-upload",
    "round-trip",
];

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Finding {
    pub id: &'static str,
    /// Predicted. Savings overlap, so they do not add up.
    pub saving_ns: i64,
    pub evidence: String,
    pub advice: String,
    /// The source lines or operators, most costly first.
    pub sites: Vec<String>,
    pub fixes: Vec<Fix>,
}

pub struct Evidence<'a> {
    pub trace: &'a Trace,
    pub trials: &'a Trials<'a>,
    pub what_if: &'a WhatIf,
    pub overlap: Overlap,
    pub ceiling: Ceiling,
    pub bandwidths: Bandwidths,
    /// Of the GPU that the verdict is about.
    pub split: Split,
}

/// Some of the copies, summed.
struct Group {
    copies: Copies,
    sites: Vec<String>,
}

impl Group {
    fn count(&self) -> Count {
        Count(self.copies.count)
    }

    fn bytes(&self) -> Bytes {
        Bytes(self.copies.bytes)
    }

    fn rate(&self) -> Rate {
        self.bytes().per(time(self.copies.dur_ns)).unwrap_or(Rate(0.0))
    }
}

fn time(nanoseconds: i64) -> Nanos {
    Nanos(nanoseconds.max(0) as u64)
}

impl Evidence<'_> {
    fn group(&self, belongs: impl Fn(usize, &Activity) -> bool) -> Group {
        let all = self.trials.activities.iter().enumerate();
        let members = || {
            all.clone().filter(|&(index, activity)| belongs(index, activity)).map(|member| member.1)
        };
        let mut copies = Copies::default();
        members().for_each(|activity| copies.add(activity));
        Group {
            copies,
            sites: self.costliest(members().map(|activity| (activity.site, activity.duration()))),
        }
    }

    /// The sites whose costs add up to the most.
    fn costliest(&self, costs: impl Iterator<Item = (Option<Name>, i64)>) -> Vec<String> {
        let mut sums = BTreeMap::<_, i64>::new();
        for (site, cost) in costs.filter_map(|(site, cost)| Some((site?, cost))) {
            let sum = sums.entry(site).or_default();
            *sum = sum.saturating_add(cost);
        }
        let mut sums: Vec<_> = sums.into_iter().collect();
        sums.sort_by_key(|site| Reverse(site.1));
        let least = sums.first().map_or(0, |most| most.1 / SLIGHT);
        let sites = sums.iter().take(MOST_SITES).filter(|site| site.1 >= least);
        sites.map(|site| self.trace.name(site.0).to_owned()).collect()
    }

    /// The fix in the user's own framework: PyTorch, JAX, CuPy or CUDA.
    fn in_code(&self, lines: [&str; 4]) -> Fix {
        let is_pytorch = |name: &String| {
            name.contains("aten::")
                || name.contains("at::native")
                || name == "vectorized_elementwise_kernel"
        };
        let framework = match self.trace.source {
            Source::Recording => self.trace.framework,
            Source::Xla => Some(Framework::Jax),
            Source::Nsight if !self.trace.names.iter().any(is_pytorch) => None,
            _ => Some(Framework::PyTorch),
        };
        let line = lines[framework.map_or(3, |framework| framework as usize)];
        Fix { purpose: "In the code".to_owned(), command: line.to_owned() }
    }
}

impl Finding {
    fn new(
        id: &'static str,
        saving_ns: i64,
        evidence: String,
        advice: &str,
        fixes: Vec<Fix>,
    ) -> Self {
        Self { id, saving_ns, evidence, advice: advice.to_owned(), sites: Vec::new(), fixes }
    }

    fn at(self, sites: Vec<String>) -> Self {
        Self { sites, ..self }
    }
}

pub fn all(evidence: &Evidence<'_>) -> Vec<Finding> {
    let mut findings = [contents::find, copies::find, kernels::find, link::find, others::find]
        .map(|find| find(evidence))
        .concat();
    findings.retain(|finding| {
        (evidence.trace.counted.is_none() || SAFE_UNDER_COUNTERS.contains(&finding.id))
            && finding.saving_ns > 0
            && finding.saving_ns as f64 >= LEAST_SAVING * evidence.split.span() as f64
    });
    findings.sort_by_key(|finding| Reverse(finding.saving_ns));
    findings
}
