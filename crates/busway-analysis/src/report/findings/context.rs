//! The input of every check on a trace.

use std::{cmp::Reverse, collections::BTreeMap};

use busway_data::trace::{Activity, Name, Trace};

use crate::report::{
    buffers::Bandwidths,
    ceiling::Ceiling,
    totals::{Copies, Split},
    what_if::{Overlap, Prediction, Simulator, WhatIf},
};

const MAX_SITES: usize = 3;
/// A site is left out if the worst one costs more than this many times as much.
const MAX_COST_RATIO: i64 = 20;

pub struct Context<'a> {
    pub trace: &'a Trace,
    pub simulator: &'a Simulator<'a>,
    pub what_if: &'a WhatIf,
    pub overlap: Overlap,
    pub ceiling: Ceiling,
    pub bandwidths: Bandwidths,
    /// The time split of the GPU that the verdict is about.
    pub split: Split,
}

impl Context<'_> {
    pub fn saving_of(&self, prediction: Prediction) -> i64 {
        self.what_if.unchanged.span_ns - prediction.span_ns
    }

    /// The totals and the costliest sites of the steady-state activities that match.
    pub fn select(&self, matches: impl Fn(usize, &Activity) -> bool) -> (Copies, Vec<String>) {
        let mut copies = Copies::default();
        let all = self.simulator.activities.iter().enumerate();
        let costs =
            all.filter(|&(index, activity)| matches(index, activity)).map(|(_, activity)| {
                copies.add(activity);
                (activity.site, activity.duration())
            });
        let sites = self.costliest(costs);
        (copies, sites)
    }

    /// The names whose costs add up to the most.
    pub fn costliest(&self, costs: impl Iterator<Item = (Option<Name>, i64)>) -> Vec<String> {
        let mut sums = BTreeMap::<_, i64>::new();
        for (site, cost) in costs.filter_map(|(site, cost)| Some((site?, cost))) {
            let sum = sums.entry(site).or_default();
            *sum = sum.saturating_add(cost);
        }
        let mut sums: Vec<_> = sums.into_iter().collect();
        sums.sort_by_key(|site| Reverse(site.1));
        let least = sums.first().map_or(0, |most| most.1 / MAX_COST_RATIO);
        let sites = sums.iter().take(MAX_SITES).filter(|site| site.1 >= least);
        sites.map(|site| self.trace.name(site.0).to_owned()).collect()
    }
}
