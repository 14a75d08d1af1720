//! The host-side calls around each copy.

use busway_data::trace::{Activity, CallKind, Direction, HostMemory, Trace};

/// A gap between two calls up to this long is taken to be the framework's dispatch overhead.
pub const MAX_DISPATCH_GAP: i64 = 100_000;

/// The time that one copy cost its thread: preparation, the call, any wait, and the return.
#[derive(Debug, Clone, Copy)]
pub struct CopyCall {
    pub prepared_from: i64,
    pub call: u32,
    /// The call that blocked until the copy was done: the copy's own, or a synchronisation right
    /// after it.
    pub wait: Option<u32>,
    pub returned: i64,
    /// When the thread made its next call, if that was soon.
    pub resumed: i64,
}

/// Gives a `CopyCall` for each activity that is a host-device copy with a known call.
pub fn of(trace: &Trace, activities: &[Activity]) -> Vec<Option<CopyCall>> {
    let calls = &trace.calls;
    let mut neighbours = vec![[None::<u32>; 2]; calls.len()];
    let mut latest =
        vec![None::<u32>; calls.iter().map(|call| call.thread as usize + 1).max().unwrap_or(0)];
    for (index, call) in calls.iter().enumerate() {
        let latest = &mut latest[call.thread as usize];
        // A driver call nested in a runtime call is neither before nor after it.
        if latest.is_none_or(|previous| calls[previous as usize].end <= call.start) {
            neighbours[index][0] = latest.replace(index as u32);
            neighbours[index][0]
                .inspect(|&previous| neighbours[previous as usize][1] = Some(index as u32));
        }
    }
    let soon_after = |index: u32| {
        neighbours[index as usize][1].filter(|&next| {
            calls[next as usize].start - calls[index as usize].end <= MAX_DISPATCH_GAP
        })
    };

    let copy_call = |activity: &Activity| {
        let (copy, index) = (activity.transfer()?, activity.call?);
        let call = &calls[index as usize];
        let is_staged = copy.host == HostMemory::Pageable
            && (copy.direction == Direction::DeviceToHost
                || call.end > activity.start + activity.duration() / 2);
        let blocks = call.kind == CallKind::BlockingCopy || is_staged;
        let sync = soon_after(index).filter(|&next| calls[next as usize].kind == CallKind::Sync);
        let last = sync.unwrap_or(index);
        let returned = calls[last as usize].end;
        let previous_end =
            neighbours[index as usize][0].map(|previous| calls[previous as usize].end);
        (call.kind != CallKind::Launch).then(|| CopyCall {
            prepared_from: previous_end
                .filter(|end| call.start - end <= MAX_DISPATCH_GAP)
                .unwrap_or(call.start),
            call: index,
            wait: sync.or(blocks.then_some(index)),
            returned,
            resumed: soon_after(last).map_or(returned, |next| calls[next as usize].start),
        })
    };
    activities.iter().map(copy_call).collect()
}
