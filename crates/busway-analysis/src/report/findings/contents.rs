//! Copies that the hashes of their contents show to be unnecessary.

use std::collections::HashMap;

use busway_data::{Bytes, trace::Direction};

use super::{
    context::Context,
    finding::{Finding, FindingKind},
};
use crate::report::redundancy::{self, Redundancy};

pub fn find(context: &Context<'_>) -> Vec<Finding> {
    if !context.trace.has_contents {
        return Vec::new();
    }
    // A copy can repeat one from the warm-up, so the whole trace is classified.
    let all = redundancy::of(&context.trace.activities);
    let steady = &all[all.len() - context.simulator.activities.len()..];
    vec![repeated_uploads(context, steady), round_trips(context, steady)]
}

fn repeated_uploads(context: &Context<'_>, kinds: &[Option<Redundancy>]) -> Finding {
    let is_repeated = |index: usize| kinds[index] == Some(Redundancy::Repeated);
    let (copies, occurrences) = context.select(|index, _| is_repeated(index));
    let sizes: HashMap<_, _> = (context.simulator.activities.iter().enumerate())
        .filter_map(|(index, activity)| activity.copy().filter(|_| is_repeated(index)))
        .filter_map(|copy| copy.hash.zip(copy.bytes))
        .collect();
    Finding {
        kind: FindingKind::RepeatedUpload {
            copies,
            distinct: sizes.into_values().map(Bytes).sum(),
        },
        saving_ns: context.saving_of(context.simulator.without(is_repeated)),
        occurrences,
    }
}

fn round_trips(context: &Context<'_>, kinds: &[Option<Redundancy>]) -> Finding {
    let is_round_trip =
        |index: usize| matches!(kinds[index], Some(Redundancy::Unchanged | Redundancy::Reuploaded));
    let (unchanged, _) = context.select(|index, _| kinds[index] == Some(Redundancy::Unchanged));
    let (reuploaded, _) = context.select(|index, activity| {
        kinds[index] == Some(Redundancy::Reuploaded)
            && activity.copy().is_some_and(|copy| copy.direction == Direction::HostToDevice)
    });
    Finding {
        kind: FindingKind::RoundTrip { reuploaded, unchanged },
        saving_ns: context.saving_of(context.simulator.without(is_round_trip)),
        occurrences: context.select(|index, _| is_round_trip(index)).1,
    }
}
