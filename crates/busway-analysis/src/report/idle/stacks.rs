//! Adds up idle time by the host's stack.

use std::collections::BTreeMap;

use busway_data::{
    stacks::{Frame, FrameKind},
    trace::Trace,
};

use super::{
    gaps::{Cause, Gap},
    tasks::{self, Loading},
};

/// A flame graph leaves out frames with under `1 / RESOLUTION` of the time.
const RESOLUTION: i64 = 300;
const MAX_DEPTH: usize = 80;

/// A box in the flame graph of idle time.
#[derive(Debug, Clone, PartialEq)]
pub struct IdleFrame {
    pub name: String,
    pub is_users: bool,
    pub depth: usize,
    /// The idle time of the boxes to its left.
    pub offset_ns: i64,
    pub idle_ns: i64,
}

/// Each frame's idle time, with that of its callees for which `is_included` holds.
fn totals<'a>(
    trace: &Trace,
    gaps: impl Iterator<Item = &'a Gap>,
    is_included: impl Fn(usize) -> bool,
) -> Vec<i64> {
    let mut totals = vec![0; trace.stacks.frames.len()];
    for (frame, gap) in gaps.filter_map(|gap| Some((gap.frame?, gap))) {
        totals[frame as usize] += gap.duration();
    }
    for (index, frame) in trace.stacks.frames.iter().enumerate().rev() {
        if let Some(caller) = frame.caller.filter(|_| is_included(index)) {
            totals[caller as usize] += totals[index];
        }
    }
    totals
}

/// The idle time under each of the user's functions, or else each range. Each is named with the
/// deepest frame that holds most of that time, which tells a checkpoint from a batch.
pub fn sites<'a>(trace: &Trace, gaps: impl Iterator<Item = &'a Gap>) -> BTreeMap<String, i64> {
    let sites = trace.stacks.sites();
    let owners = trace.stacks.inherited(|callers: usize, id, frame: &Frame| {
        let is_outer_range = frame.kind == FrameKind::Range && sites[id as usize].is_only_a_range();
        let is_owner = frame.caller.is_none() || frame.kind == FrameKind::User || is_outer_range;
        if is_owner { id as usize } else { callers }
    });
    let totals = totals(trace, gaps, |frame| owners[frame] != frame);
    // The frames with over half of an owner's time are one chain, and callees come last.
    let with_most = (0..totals.len()).filter(|&frame| totals[frame] > totals[owners[frame]] / 2);
    // How a DataLoader waits says nothing.
    let tasks = tasks::of_frames(trace);
    let waits = |caller| tasks[caller as usize] == Some(Cause::DataLoading(Loading::SlowWorkers));
    let with_most = with_most.filter(|&frame| {
        owners[frame] == frame || !trace.stacks.frames[frame].caller.is_some_and(waits)
    });
    let deepest: BTreeMap<_, _> = with_most.map(|frame| (owners[frame], frame)).collect();
    let mut costs = BTreeMap::new();
    for (owner, frame) in deepest {
        *costs.entry(sites[frame].text(trace)).or_default() += totals[owner];
    }
    costs
}

pub fn flame_graph(trace: &Trace, gaps: &[Gap]) -> Vec<IdleFrame> {
    let totals = totals(trace, gaps.iter(), |_| true);
    let all: i64 = gaps.iter().filter(|gap| gap.frame.is_some()).map(Gap::duration).sum();
    let depths = trace.stacks.inherited(|callers: usize, _, _| callers + 1);
    // Each frame's next callee starts here.
    let (mut offsets, mut next_root, mut boxes) = (vec![0; totals.len()], 0, Vec::new());
    for (index, frame) in trace.stacks.frames.iter().enumerate() {
        if totals[index] <= all / RESOLUTION || depths[index] > MAX_DEPTH {
            continue;
        }
        let next = frame.caller.map_or(&mut next_root, |caller| &mut offsets[caller as usize]);
        let offset_ns = std::mem::replace(next, *next + totals[index]);
        offsets[index] = offset_ns;
        boxes.push(IdleFrame {
            name: trace.name(frame.name).to_owned(),
            is_users: frame.kind == FrameKind::User,
            depth: depths[index] - 1,
            offset_ns,
            idle_ns: totals[index],
        });
    }
    boxes
}
