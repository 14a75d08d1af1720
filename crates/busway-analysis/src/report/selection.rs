//! Selects the part of a trace to analyse: the user's window or range.

use std::collections::BTreeSet;

use busway_data::{Intervals, Nanos, trace::Trace};

#[derive(Debug, Clone, Default)]
pub struct Selection {
    /// Both times count from the first GPU work.
    pub start: Option<Nanos>,
    pub end: Option<Nanos>,
    pub range: Option<String>,
}

impl Selection {
    /// Keeps the work that starts in the window and was issued in the range. If no range has that
    /// name, gives some names that exist.
    pub fn apply(&self, trace: &mut Trace) -> Result<(), Vec<String>> {
        let origin = trace.origin();
        let at = |offset: Nanos| origin.saturating_add_unsigned(offset.0);
        let window = self.start.map_or(i64::MIN, at)..self.end.map_or(i64::MAX, at);
        let ranges = self.range.as_ref().map(|wanted| {
            // `ProfilerStep` stands for every `ProfilerStep#N`.
            let matches =
                |name: &str| name == wanted.trim() || name.split('#').next() == Some(wanted.trim());
            trace
                .ranges
                .iter()
                .filter(|range| matches(trace.name(range.name)))
                .map(|range| [range.start, range.end])
                .collect::<Intervals>()
        });
        if ranges.as_ref().is_some_and(|ranges| ranges.0.is_empty()) {
            let names: BTreeSet<_> =
                trace.ranges.iter().map(|range| trace.name(range.name)).collect();
            return Err(names.into_iter().take(12).map(str::to_owned).collect());
        }
        let is_kept = |start, issued| {
            window.contains(&start) && ranges.as_ref().is_none_or(|ranges| ranges.contains(issued))
        };
        let calls = &trace.calls;
        let mut left_out = Vec::new();
        trace.activities.retain(|activity| {
            let issued = activity.call.map_or(activity.start, |call| calls[call as usize].start);
            let is_kept = is_kept(activity.start, issued);
            left_out.extend((!is_kept).then_some([activity.start, activity.end]));
            is_kept
        });
        trace.ends_at = trace.ends_at.filter(|_| self.end.is_none() && self.range.is_none());
        trace.left_out = left_out.into_iter().collect();
        // With idle time cut out, every counted launch but the first starts as it is issued.
        if let Some(launches) = &mut trace.counted {
            launches.retain(|launch| is_kept(launch.issued.max(origin), launch.issued));
        }
        Ok(())
    }
}
