//! Gives each counted launch the time of its kernels.

use busway_data::{
    counters::Counter,
    recording::Counted,
    trace::{CountedLaunch, Name, Work},
};
use foldhash::HashMap;

use crate::trace::builder::{Builder, span};

/// The stream id for kernels that have counters but no activity record.
const UNTRACED: u64 = u64::MAX - 1;

/// Each launch comes with its time, its name and its site.
pub fn attach(builder: &mut Builder, launches: Vec<(i64, Counted, Name, Option<Name>)>) {
    if launches.is_empty() {
        return;
    }
    let mut traced = HashMap::<_, (u32, i64)>::default();
    for (kernel, correlation) in builder.activities.iter().filter(|pair| pair.0.is_kernel()) {
        let (count, time) = traced.entry(*correlation).or_default();
        (*count, *time) = (count.saturating_add(1), time.saturating_add(kernel.duration()));
    }
    let launch = |(issued, counted, name, site): (i64, Counted, Name, Option<Name>)| {
        let Counted { device, counts, allocated, .. } = counted;
        let correlation = Some((0, counted.correlation.into()));
        builder.check_time([issued; 2]).then_some(())?;
        let (kernels, duration) = traced.remove(&correlation).or_else(|| {
            let time = Some(span(issued, counts[Counter::Nanoseconds]?))
                .filter(|&time| builder.check_time(time))?;
            builder.named_activity(time, device, (UNTRACED, 0), name, Work::Kernel, correlation);
            Some((1, time[1] - time[0]))
        })?;
        Some(CountedLaunch { issued, duration, kernels, device, name, site, counts, allocated })
    };
    builder.trace.counted = Some(launches.into_iter().filter_map(launch).collect());
}
