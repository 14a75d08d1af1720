//! What a trace shows to be worth fixing, and what each fix would save.

mod contents;
mod context;
mod copies;
mod finding;
mod idle;
mod kernels;
mod link;
mod stalls;

use std::cmp::Reverse;

pub use context::Context;
pub use finding::{
    DeviceMemory, Finding, FindingKind, Kernels, Occurrences, Remedy, Rereads, ZeroCopy,
};

/// A finding is reported only if it saves at least this share of the span.
pub const MIN_SAVING: f64 = 0.02;

/// Every finding worth reporting, the largest saving first.
pub fn all(context: &Context<'_>) -> Vec<Finding> {
    let mut findings =
        [contents::find, copies::find, kernels::find, link::find, stalls::find, idle::find]
            .map(|find| find(context))
            .concat();
    findings.retain(|finding| {
        (context.trace.counted.is_none() || finding.is_valid_under_counters())
            && finding.saving_ns > 0
            && finding.saving_ns as f64 >= MIN_SAVING * context.split.span() as f64
    });
    findings.sort_by_key(|finding| Reverse(finding.saving_ns));
    findings
}
