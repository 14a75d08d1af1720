//! Finds copies whose contents had been copied before.

use std::collections::{HashMap, HashSet};

use busway_data::trace::{Activity, Direction, Trace};
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Redundancy {
    /// An H2D copy of data that the same GPU had already received.
    Repeated,
    /// A D2H copy of data that is unchanged since its H2D copy.
    Unchanged,
    /// A D2H copy, or the H2D copy that sent the same data back.
    Reuploaded,
}

/// How many of the bytes copied between host and device were hashed.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Contents {
    pub hashed_bytes: u64,
    pub copied_bytes: u64,
}

impl Contents {
    pub fn of(trace: &Trace) -> Option<Self> {
        let bytes = |needs_hash: bool| {
            let copies = trace.activities.iter().filter_map(Activity::transfer);
            let copies = copies.filter(|copy| copy.hash.is_some() || !needs_hash);
            copies.filter_map(|copy| copy.bytes).fold(0, u64::saturating_add)
        };
        trace.has_contents.then(|| Self { hashed_bytes: bytes(true), copied_bytes: bytes(false) })
    }
}

/// Classifies each activity by the direction in which the same contents were last copied.
pub fn of(activities: &[Activity]) -> Vec<Option<Redundancy>> {
    let mut redundancy = vec![None; activities.len()];
    let (mut last_copies, mut sent) = (HashMap::new(), HashSet::new());
    for (index, activity) in activities.iter().enumerate() {
        let Some((direction, hash)) =
            activity.transfer().and_then(|copy| Some((copy.direction, copy.hash?)))
        else {
            continue;
        };
        let is_sent_again =
            direction == Direction::HostToDevice && !sent.insert((activity.device, hash));
        redundancy[index] = match (last_copies.insert(hash, (direction, index)), direction) {
            (Some((Direction::DeviceToHost, download)), Direction::HostToDevice) => {
                redundancy[download].get_or_insert(Redundancy::Reuploaded);
                Some(Redundancy::Reuploaded)
            }
            (Some((Direction::HostToDevice, _)), Direction::DeviceToHost) => {
                Some(Redundancy::Unchanged)
            }
            _ => is_sent_again.then_some(Redundancy::Repeated),
        };
    }
    redundancy
}
