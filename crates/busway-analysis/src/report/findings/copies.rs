//! Copies that are made in a slow way.

use super::{
    context::Context,
    finding::{Finding, FindingKind},
};
use crate::report::what_if::{is_pageable, is_small};

pub fn find(context: &Context<'_>) -> Vec<Finding> {
    vec![pageable(context), small_copies(context), readbacks(context), no_overlap(context)]
}

fn pageable(context: &Context<'_>) -> Finding {
    let (copies, occurrences) = context.select(|_, activity| is_pageable(activity));
    let run_saving_ns = context.saving_of(context.what_if.run);
    let kind = FindingKind::Pageable { copies, pinned_rate: context.ceiling.rate, run_saving_ns };
    Finding { kind, saving_ns: context.saving_of(context.what_if.pin), occurrences }
}

fn small_copies(context: &Context<'_>) -> Finding {
    let batchable = context.simulator.batchable();
    let (copies, occurrences) = context.select(|index, _| batchable[index]);
    let saving_ns = context.saving_of(context.what_if.batch);
    Finding { kind: FindingKind::SmallCopies(copies), saving_ns, occurrences }
}

fn readbacks(context: &Context<'_>) -> Finding {
    let (copies, occurrences) = context.select(|index, _| context.simulator.is_readback(index));
    let saving_ns = context.saving_of(context.what_if.defer);
    Finding { kind: FindingKind::SyncReadback(copies), saving_ns, occurrences }
}

fn no_overlap(context: &Context<'_>) -> Finding {
    let (what_if, overlap) = (context.what_if, context.overlap);
    let (copies, occurrences) =
        context.select(|_, activity| activity.transfer().is_some() && !is_small(activity));
    Finding {
        kind: FindingKind::NoOverlap {
            copies,
            are_kernels_negligible: overlap.are_kernels_negligible,
        },
        saving_ns: if overlap.is_worthless {
            0
        } else {
            what_if.pin.span_ns - what_if.overlap.span_ns
        },
        occurrences,
    }
}
