//! A trace's copies, grouped by direction, kind of host memory and size.

use std::collections::BTreeMap;

use busway_data::{
    Bytes, Nanos, Rate,
    trace::{Direction, HostMemory, Trace},
};
use serde::Serialize;

use super::{totals::Copies, what_if::SMALL_COPY};

/// The largest size in each class but the last.
const SIZE_CLASSES: [u64; 4] = [4 << 10, SMALL_COPY, 4 << 20, 64 << 20];

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct CopyClass {
    pub direction: Direction,
    pub host: HostMemory,
    pub crosses_the_link: bool,
    /// These two are `None` where sizes were not recorded.
    pub smallest: Option<Bytes>,
    pub largest: Option<Bytes>,
    #[serde(flatten)]
    pub copies: Copies,
}

impl CopyClass {
    pub fn rate(&self) -> Option<Rate> {
        self.largest.and(Bytes(self.copies.bytes).per(Nanos(self.copies.dur_ns as u64)))
    }
}

pub fn copy_classes(trace: &Trace) -> Vec<CopyClass> {
    let mut classes = BTreeMap::new();
    for (activity, copy) in
        trace.activities.iter().filter_map(|activity| Some((activity, activity.copy()?)))
    {
        let (size, class) = (
            copy.bytes.map(Bytes),
            copy.bytes.map(|bytes| SIZE_CLASSES.partition_point(|&limit| limit < bytes)),
        );
        let class = classes.entry((copy.direction, copy.host, class)).or_insert(CopyClass {
            direction: copy.direction,
            host: copy.host,
            crosses_the_link: copy.direction.is_host_device(),
            smallest: size,
            largest: size,
            copies: Copies::default(),
        });
        (class.smallest, class.largest) = (class.smallest.min(size), class.largest.max(size));
        class.copies.add(activity);
    }
    classes.into_values().collect()
}
