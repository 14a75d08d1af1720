//! Predicts the effect of each fix, by replaying the trace with its copies edited.

use busway_data::{
    Link, Rate,
    cost::{self, pinned_rate_on},
    run_cost,
    trace::{Activity, Direction, HostMemory},
};
use serde::Serialize;

use super::{
    copy_calls::CopyCall,
    replay::{Edit, Replay},
    under_run,
};

/// Up to this size, a copy's time is dominated by call overhead and not by bandwidth.
pub const SMALL_COPY: u64 = 256 << 10;
const NEGLIGIBLE_RATIO: i64 = 16;
/// The nanoseconds that the driver takes to queue a copy from pinned memory.
const PINNED_CALL: i64 = 2_000;

/// These are NVIDIA's and AMD's published figures.
const C2C: Rate = Rate(450.0);
const COHERENCY_COSTS: [f64; 2] = [0.05, 0.15];

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Prediction {
    pub span_ns: i64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct WhatIf {
    /// The trace as it is, without the profiler's overhead.
    pub unchanged: Prediction,
    pub pin: Prediction,
    /// Overlapped copies are also pinned.
    pub overlap: Prediction,
    pub batch: Prediction,
    pub defer: Prediction,
    pub resident: Prediction,
    pub run: Prediction,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Hardware {
    pub interconnect: Interconnect,
    pub span_ns: i64,
    /// The upper end of the prediction, where it is a range.
    pub longest_span_ns: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interconnect {
    Pcie(Link),
    NvlinkC2c,
    UnifiedMemory,
}

/// How much there is for copies to overlap with.
#[derive(Debug, Clone, Copy)]
pub struct Overlap {
    pub are_kernels_negligible: bool,
    /// Overlap hides at most the shorter of copies and other work, so it is worthless if either is
    /// negligible. The other work includes the host's.
    pub is_worthless: bool,
    /// Whether H2D and D2H copies gain by overlapping each other, even though the kernels are
    /// short.
    pub gains_both_ways: bool,
}

pub struct Simulator<'a> {
    pub replay: &'a Replay<'a>,
    pub activities: &'a [Activity],
    pub copy_calls: &'a [Option<CopyCall>],
    pub rate: Rate,
    /// The warm-up's duration, which no change affects.
    pub warm_up: i64,
    /// The replay's span with no change.
    pub unchanged: i64,
    /// The idle time after the last activity, which no change affects either.
    pub idle_at_end: i64,
    /// The share of the span in which a DataLoader's workers set the pace.
    pub paced_by_loader: f64,
}

pub fn is_small(activity: &Activity) -> bool {
    activity.transfer().is_some_and(|copy| copy.bytes.is_some_and(|bytes| bytes <= SMALL_COPY))
}

pub fn is_pageable(activity: &Activity) -> bool {
    activity.transfer().is_some_and(|copy| copy.host == HostMemory::Pageable) && !is_small(activity)
}

fn bytes_of(activity: &Activity) -> Option<u64> {
    activity.transfer()?.bytes
}

fn dominates(large: i64, small: i64) -> bool {
    small <= large / NEGLIGIBLE_RATIO
}

impl Simulator<'_> {
    fn predict(&self, edit: impl Fn(usize, &Activity) -> Edit) -> Prediction {
        self.prediction(self.replay.span(edit))
    }

    fn prediction(&self, span: i64) -> Prediction {
        let saving = self.unchanged - span;
        let unchanged = self.warm_up + self.unchanged + self.idle_at_end;
        Prediction { span_ns: unchanged - self.gain_from(saving).min(saving) }
    }

    /// While the workers set the pace, any other time that is saved goes to waiting for them.
    pub fn gain_from(&self, saving: i64) -> i64 {
        saving - (saving as f64 * self.paced_by_loader.min(1.0)) as i64
    }

    /// Predicts the span with the activities at some indexes removed.
    pub fn without(&self, is_removed: impl Fn(usize) -> bool) -> Prediction {
        self.predict(|index, _| if is_removed(index) { Edit::Removed } else { Edit::Keep })
    }

    fn pinned_time(&self, activity: &Activity) -> i64 {
        let pinned = bytes_of(activity)
            .filter(|_| is_pageable(activity))
            .map(|bytes| cost::dma_time(bytes, self.rate));
        pinned.map_or(activity.duration(), |time| time.min(activity.duration()))
    }

    /// For each activity, whether it is a small copy that could be batched with the next on its
    /// stream.
    pub fn batchable(&self) -> Vec<bool> {
        let (mut joins, mut next_on_stream) =
            (vec![false; self.activities.len()], std::collections::BTreeMap::new());
        for (index, activity) in self.activities.iter().enumerate().rev() {
            let direction =
                activity.transfer().filter(|_| is_small(activity)).map(|copy| copy.direction);
            joins[index] = next_on_stream.insert(activity.stream, direction) == Some(direction)
                && direction.is_some();
        }
        joins
    }

    /// Whether this is a small D2H copy that its thread waited for.
    pub fn is_readback(&self, index: usize) -> bool {
        let activity = &self.activities[index];
        let is_download =
            activity.transfer().is_some_and(|copy| copy.direction == Direction::DeviceToHost);
        is_download
            && is_small(activity)
            && self.copy_calls[index].is_some_and(|copy_call| copy_call.wait.is_some())
    }

    /// The total time of kernels, H2D copies and D2H copies, with all host memory pinned.
    fn busy_times(&self) -> [i64; 3] {
        let total = |time: &dyn Fn(&Activity) -> Option<i64>| {
            self.activities.iter().filter_map(time).fold(0, i64::saturating_add)
        };
        let kernels = total(&|activity| activity.is_kernel().then(|| activity.duration()));
        let [up, down] = [Direction::HostToDevice, Direction::DeviceToHost].map(|direction| {
            total(&|activity| {
                activity
                    .transfer()
                    .filter(|copy| copy.direction == direction)
                    .map(|_| self.pinned_time(activity))
            })
        });
        [kernels, up, down]
    }

    pub fn overlap(&self, what_if: &WhatIf) -> Overlap {
        let [kernels, up, down] = self.busy_times();
        let copies = up.saturating_add(down);
        let [pinned, overlapped, resident] =
            [what_if.pin, what_if.overlap, what_if.resident].map(|one| one.span_ns - self.warm_up);
        let are_directions_comparable = !dominates(up.max(down), up.min(down));
        Overlap {
            are_kernels_negligible: dominates(copies, kernels),
            is_worthless: dominates(kernels, copies) || dominates(copies, resident.max(kernels)),
            gains_both_ways: kernels < up.min(down)
                && are_directions_comparable
                && overlapped < pinned / 10 * 9,
        }
    }

    pub fn fixes(&self) -> WhatIf {
        let batchable = self.batchable();
        let last_readback = (0..self.activities.len()).rfind(|&index| self.is_readback(index));
        let batched_bytes: f64 = self
            .activities
            .iter()
            .zip(&batchable)
            .filter(|pair| *pair.1)
            .filter_map(|pair| bytes_of(pair.0))
            .map(|bytes| bytes as f64)
            .sum();
        let batch = self.without(|index| batchable[index]);
        WhatIf {
            unchanged: self.prediction(self.unchanged),
            pin: self.predict(|_, activity| self.when_pinned(activity)),
            overlap: self.predict(|_, activity| match activity.transfer() {
                Some(_) if !is_small(activity) => Edit::Overlaps(self.pinned_time(activity)),
                _ => Edit::Keep,
            }),
            batch: Prediction { span_ns: batch.span_ns + (batched_bytes / self.rate.0) as i64 },
            defer: self.without(|index| self.is_readback(index) && Some(index) != last_readback),
            resident: self.without(|index| is_avoidable(&self.activities[index])),
            run: self.under_run(),
        }
    }

    fn under_run(&self) -> Prediction {
        let edits = under_run::edits(self.replay.trace, self.rate);
        let edits = &edits[edits.len() - self.activities.len()..];
        let span =
            self.replay.span_with_allocations(run_cost::allocation_time, |index, _| edits[index]);
        self.prediction(span)
    }

    fn when_pinned(&self, activity: &Activity) -> Edit {
        let duration = self.pinned_time(activity);
        match is_pageable(activity) {
            true if under_run::is_buffered(self.replay.trace, activity) => {
                Edit::Queued { lead: PINNED_CALL, duration }
            }
            true => Edit::Takes(duration),
            false => Edit::Keep,
        }
    }

    /// A faster link does not help a pageable copy, which is bound by its staging.
    pub fn at_rate(&self, rate: Rate) -> Prediction {
        self.predict(|_, activity| {
            match bytes_of(activity)
                .filter(|_| !is_small(activity))
                .map(|bytes| cost::dma_time(bytes, rate))
            {
                Some(time) if !is_pageable(activity) || time > activity.duration() => {
                    Edit::Takes(time)
                }
                _ => Edit::Keep,
            }
        })
    }

    pub fn hardware(&self, links: &[Link]) -> Vec<Hardware> {
        let at = |interconnect, rate| Hardware {
            interconnect,
            span_ns: self.at_rate(rate).span_ns,
            longest_span_ns: None,
        };
        let [least, most] = COHERENCY_COSTS.map(|cost| {
            self.predict(|_, activity| match activity.is_kernel() {
                true => Edit::Takes((activity.duration() as f64 * (1.0 + cost)) as i64),
                false if is_avoidable(activity) => Edit::Removed,
                false => Edit::Keep,
            })
        });
        let unified = Hardware {
            interconnect: Interconnect::UnifiedMemory,
            span_ns: least.span_ns,
            longest_span_ns: Some(most.span_ns),
        };
        let usual: Vec<_> = (3..=6).filter_map(|generation| Link::new(generation, 16)).collect();
        let links = if links.is_empty() { &usual } else { links }
            .iter()
            .map(|&link| at(Interconnect::Pcie(link), pinned_rate_on(link)));
        links.chain([at(Interconnect::NvlinkC2c, C2C), unified]).collect()
    }
}

/// With resident data, only small D2H copies of results remain.
fn is_avoidable(activity: &Activity) -> bool {
    activity
        .transfer()
        .is_some_and(|copy| copy.direction == Direction::HostToDevice || !is_small(activity))
}
