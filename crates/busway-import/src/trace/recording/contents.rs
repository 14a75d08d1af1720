//! Gives each copy the hash of its bytes.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    num::NonZeroU64,
};

use busway_data::{Intervals, recording::Hashed, trace::Work};
use foldhash::HashMap;

use crate::trace::builder::{Builder, span};

/// Returns the intervals that the hashing took.
pub fn attach(builder: &mut Builder, hashes: &[(i64, Hashed)]) -> Intervals {
    let mut by_copy = HashMap::<_, VecDeque<_>>::default();
    let mut by_call = HashMap::<_, Vec<_>>::default();
    for (_, hashed) in hashes {
        by_call.entry(hashed.correlation).or_default().push(hashed);
    }
    for (correlation, parts) in by_call {
        // CUPTI can report all the copies of a `cuMemcpyBatchAsync` as one.
        let whole = (parts.len() > 1).then(|| combined(&parts));
        for (bytes, hash) in parts.iter().map(|part| (part.bytes, part.hash)).chain(whole) {
            by_copy.entry((correlation.into(), bytes)).or_default().push_back(hash);
        }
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

/// The size and hash of a whole batch. Two batches get the same hash if all their parts are equal.
fn combined(parts: &[&Hashed]) -> (u64, NonZeroU64) {
    let mut hasher = DefaultHasher::new();
    parts.iter().for_each(|part| (part.bytes, part.hash).hash(&mut hasher));
    let bytes = parts.iter().fold(0, |sum: u64, part| sum.saturating_add(part.bytes));
    (bytes, NonZeroU64::new(hasher.finish()).unwrap_or(NonZeroU64::MIN))
}
