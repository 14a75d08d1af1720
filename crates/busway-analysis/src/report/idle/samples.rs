//! Gives each idle gap its stacks, from the samples that fall in gaps.
//!
//! Most gaps are shorter than the time between samples. In a loop, gaps of a similar length between the
//! same two kernels have the same causes, so a gap without a sample takes the nearest from those.

use std::collections::BTreeMap;

use busway_data::{
    Intervals,
    stacks::{FrameId, Sample},
    trace::{Activity, Name},
};

/// A longer gap without a sample was missed by the sampler, and gets no stack.
const MAX_UNSAMPLED: i64 = 50_000_000;

/// A gap's length as a power of four, and the work before and after it.
type Class = (u32, Option<[Name; 2]>);

pub struct GapSamples<'a> {
    threads: Vec<Vec<Sample>>,
    activities: &'a [&'a Activity],
    /// Each thread's samples in each class of gap, sorted by time.
    by_class: BTreeMap<(u32, Class), Vec<Sample>>,
}

impl<'a> GapSamples<'a> {
    pub fn new(threads: Vec<Vec<Sample>>, activities: &'a [&Activity], gaps: &Intervals) -> Self {
        let mut this = Self { threads: Vec::new(), activities, by_class: BTreeMap::new() };
        for (thread, samples) in (0..).zip(&threads) {
            for &sample in samples {
                let gap = gaps.first_overlapping([sample.time, sample.time.saturating_add(1)]);
                let classes = gap.map(|gap| this.classes(gap));
                for class in classes.into_iter().flatten() {
                    this.by_class.entry((thread, class)).or_default().push(sample);
                }
            }
        }
        Self { threads, ..this }
    }

    /// A gap's own class, and then that of all gaps of its length.
    fn classes(&self, [start, end]: [i64; 2]) -> [Class; 2] {
        let next = self.activities.partition_point(|activity| activity.start < end);
        let name = |index: usize| self.activities.get(index).map_or(Name::MAX, |it| it.name);
        let length = (end - start).max(1).ilog(4);
        [(length, Some([name(next.wrapping_sub(1)), name(next)])), (length, None)]
    }

    /// Visits all of `part`, which lies in `gap`, in order. Each moment gets the nearest sample.
    pub fn visit(
        &self,
        thread: u32,
        gap: [i64; 2],
        part: [i64; 2],
        visit: &mut impl FnMut([i64; 2], Option<FrameId>),
    ) {
        let all = self.threads.get(thread as usize).map_or(&[][..], Vec::as_slice);
        let from = |time: i64| all.partition_point(|sample| sample.time < time);
        let inside = &all[from(gap[0])..from(gap[1])];
        if inside.is_empty() {
            return visit(part, self.nearest_in_class(thread, gap));
        }
        let first = inside.partition_point(|sample| sample.time < part[0]).saturating_sub(1);
        let mut now = part[0];
        for (index, sample) in inside.iter().enumerate().skip(first) {
            let next = inside.get(index + 1);
            let end = next.map_or(part[1], |next| sample.time.midpoint(next.time).min(part[1]));
            if end > now && (end == part[1] || next.is_none_or(|next| next.frame != sample.frame)) {
                visit([now, end], sample.frame);
                now = end;
            }
            if now == part[1] {
                break;
            }
        }
    }

    fn nearest_in_class(&self, thread: u32, gap: [i64; 2]) -> Option<FrameId> {
        (gap[1] - gap[0] <= MAX_UNSAMPLED).then_some(())?;
        let samples = self.classes(gap).iter().find_map(|&it| self.by_class.get(&(thread, it)))?;
        let next = samples.partition_point(|sample| sample.time < gap[0]);
        let neighbours = samples[next.saturating_sub(1)..].iter().take(2);
        neighbours.min_by_key(|sample| sample.time.abs_diff(gap[0]))?.frame
    }
}
