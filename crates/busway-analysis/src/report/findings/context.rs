//! The input of every check on a trace.

use std::{cmp::Reverse, collections::BTreeMap};

use busway_data::trace::{Activity, Name, Trace};

use super::finding::Occurrences;
use crate::report::{
    buffers::Bandwidths,
    ceiling::Ceiling,
    idle::Gap,
    program::Program,
    totals::{Copies, Split},
    what_if::{Overlap, Prediction, Simulator, WhatIf},
};

const MAX_SITES: usize = 20;
/// A site is left out if the worst one costs more than this many times as much.
const MAX_COST_RATIO: i64 = 20;

pub struct Context<'a> {
    pub trace: &'a Trace,
    pub simulator: &'a Simulator<'a>,
    pub what_if: &'a WhatIf,
    pub overlap: Overlap,
    pub ceiling: Ceiling,
    pub bandwidths: Bandwidths,
    pub program: Program,
    /// The time split of the GPU that the verdict is about.
    pub split: Split,
    /// That GPU's idle time.
    pub gaps: &'a [Gap],
}

impl Context<'_> {
    pub fn saving_of(&self, prediction: Prediction) -> i64 {
        self.what_if.unchanged.span_ns - prediction.span_ns
    }

    /// The totals and the costliest sites of the steady-state activities that match.
    pub fn select(&self, matches: impl Fn(usize, &Activity) -> bool) -> (Copies, Occurrences) {
        let (mut copies, mut spans) = (Copies::default(), Vec::new());
        let all = self.simulator.activities.iter().enumerate();
        let costs =
            all.filter(|&(index, activity)| matches(index, activity)).map(|(_, activity)| {
                copies.add(activity);
                spans.push([activity.start, activity.end]);
                (activity.site, activity.duration())
            });
        let sites = self.costliest(costs);
        (copies, Occurrences { sites, spans: spans.into_iter().collect() })
    }

    /// The names whose costs add up to the most.
    pub fn costliest(
        &self,
        costs: impl Iterator<Item = (Option<Name>, i64)>,
    ) -> Vec<(String, i64)> {
        let mut sums = BTreeMap::<_, i64>::new();
        for (site, cost) in costs.filter_map(|(site, cost)| Some((site?, cost))) {
            let sum = sums.entry(site).or_default();
            *sum = sum.saturating_add(cost);
        }
        ranked(sums.into_iter().map(|(site, cost)| (self.trace.name(site), cost)))
    }
}

/// The sites that are worth showing, the costliest first.
pub fn ranked(sites: impl IntoIterator<Item = (impl Into<String>, i64)>) -> Vec<(String, i64)> {
    let mut sites = Vec::from_iter(sites);
    sites.sort_by_key(|site| Reverse(site.1));
    let least = sites.first().map_or(0, |most| most.1 / MAX_COST_RATIO);
    let shown = sites.into_iter().take(MAX_SITES).filter(|site| site.1 >= least);
    shown.map(|(site, cost)| (site.into(), cost)).collect()
}
