//! The edits that turn a trace into what it would be under `busway run`.

use std::collections::BTreeMap;

use busway_data::{
    Rate,
    run_cost::{self, Cost, MAX_BUFFERED_LEN, RunCosts},
    trace::{Activity, Call, CallKind, Direction, HostMemory, Trace},
};

use super::replay::Edit;

/// Whether this is an upload that the driver copies to a buffer of its own, and returns from. Its time is
/// in the call, and not in its DMA.
pub fn is_buffered(trace: &Trace, activity: &Activity) -> bool {
    trace.call_of(activity).is_some_and(|call| call.kind == CallKind::AsyncCopy)
        && activity.transfer().is_some_and(|copy| {
            (copy.direction, copy.host) == (Direction::HostToDevice, HostMemory::Pageable)
                && copy.bytes.is_some_and(|bytes| bytes <= MAX_BUFFERED_LEN as u64)
        })
}

/// An edit for each of the trace's activities. Those of the warm-up decide which files get pinned too.
pub fn edits(trace: &Trace, pinned: Rate) -> Vec<Edit> {
    let (mut costs, mut last_returns) = (RunCosts::default(), BTreeMap::new());
    let edit = |activity: &Activity| {
        let copy = activity.transfer().filter(|copy| copy.host == HostMemory::Pageable)?;
        let gap = |call: &Call| {
            let last = last_returns.insert(call.thread, call.end)?;
            Some((call.thread, (call.start - last).max(0) as u64))
        };
        let is_long = copy.bytes? >= run_cost::MIN_SHORT_COPY_LEN as u64;
        let call = trace.call_of(activity).filter(|_| is_long);
        let gap = call.and_then(gap).unwrap_or((call.map_or(0, |call| call.thread), u64::MAX));
        let Cost { lead, duration } = costs.next(copy, activity.duration(), gap, pinned)?;
        Some(match lead {
            1.. if is_buffered(trace, activity) => {
                Edit::Queued { lead, duration: duration.min(activity.duration()) }
            }
            _ => Edit::Takes((lead + duration).min(activity.duration())),
        })
    };
    trace.activities.iter().map(edit).map(|edit| edit.unwrap_or(Edit::Keep)).collect()
}
