//! Gives each copy the hash of its bytes.

use std::collections::VecDeque;

use busway_data::{Intervals, recording::Hashed, trace::Work};
use foldhash::HashMap;

use crate::trace::builder::{Builder, span};

/// Returns the intervals that the hashing took.
pub fn attach(builder: &mut Builder, hashes: &[(i64, Hashed)]) -> Intervals {
    let mut by_copy = HashMap::<_, VecDeque<_>>::default();
    for (_, hashed) in hashes {
        by_copy
            .entry((hashed.correlation.into(), hashed.bytes))
            .or_default()
            .push_back(hashed.hash);
    }
    let mut copy_ends = HashMap::default();
    for (activity, correlation) in &mut builder.activities {
        if let (Work::Copy(copy), Some((_, correlation))) = (&mut activity.kind, *correlation)
            && let Some(hashes) =
                copy.bytes.and_then(|bytes| by_copy.get_mut(&(correlation, bytes)))
        {
            copy.hash = hashes.pop_front();
            copy_ends.insert(correlation, activity.end);
        }
    }
    let taken = |&(time, hashed): &(i64, Hashed)| {
        let [start, end] = span(time, hashed.duration);
        // The stream was held from the end of its copy, while the driver woke the thread that hashes.
        let held_from = copy_ends.get(&hashed.correlation.into()).filter(|_| hashed.was_in_stream);
        [held_from.map_or(start, |&held_from| start.min(held_from)), end]
    };
    hashes.iter().map(taken).collect()
}
