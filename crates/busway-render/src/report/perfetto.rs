//! A trace in the JSON that Perfetto opens, with the report's verdict and findings on it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
};

use busway_analysis::report::Report;
use busway_data::trace::Trace;
use serde_json::{Value, json};

use super::{
    findings::callouts,
    timeline::{LANES, label_of, lane_of},
    verdict::headline,
};

const START: &str = "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{\"name\":";
const VERDICT_END: &str = r#","ph":"i","s":"g","ts":0}"#;

/// Whether the text starts with a verdict, as no profiler's trace does.
pub fn is_export(text: &str) -> bool {
    let first_event = text.strip_prefix(START).and_then(|rest| rest.lines().next());
    first_event.is_some_and(|event| event.trim_end_matches(',').ends_with(VERDICT_END))
}

/// The tracks of one lane of a stream. Perfetto drops a slice that crosses another on its track, and a
/// kernel may start before the one ahead of it has ended.
#[derive(Default)]
struct Tracks {
    busy_until: BinaryHeap<Reverse<(i64, usize)>>,
    free: BinaryHeap<Reverse<usize>>,
}

impl Tracks {
    /// Takes the first free track, or else the track `new`.
    fn take(&mut self, start: i64, end: i64, new: usize) -> usize {
        while let Some(&Reverse((_, track))) =
            self.busy_until.peek().filter(|next| next.0.0 <= start)
        {
            self.busy_until.pop();
            self.free.push(Reverse(track));
        }
        let track = self.free.pop().map_or(new, |free| free.0);
        self.busy_until.push(Reverse((end, track)));
        track
    }
}

pub fn to_perfetto(report: &Report, trace: &Trace) -> String {
    let origin = trace.origin();
    let microseconds = |nanoseconds: i64| nanoseconds as f64 / 1e3;
    let mut text = format!("{START}{}{VERDICT_END}", json!(headline(report).1));
    let mut add = |event: Value| text.extend([",\n", &event.to_string()]);
    for finding in callouts(report).into_iter().map(|callout| callout.message) {
        add(
            json!({"ph": "i", "s": "g", "ts": 0, "name": finding.headline, "args": {"detail": finding.detail}}),
        );
    }
    let (mut lanes, mut new_track) = (BTreeMap::<_, Tracks>::new(), 1);
    for activity in &trace.activities {
        let (process, lane) = (u64::from(activity.device) + 1, lane_of(activity));
        let tracks = lanes.entry((process, activity.stream, lane)).or_default();
        let track = tracks.take(activity.start, activity.end, new_track);
        if track == new_track {
            new_track += 1;
            add(
                json!({"ph": "M", "pid": process, "name": "process_name", "args": {"name": format!("GPU {}", activity.device)}}),
            );
            let name = format!("{}, stream {}", LANES[lane], activity.stream);
            add(
                json!({"ph": "M", "pid": process, "tid": track, "name": "thread_name", "args": {"name": name}}),
            );
        }
        let bytes = activity.copy().and_then(|copy| copy.bytes);
        let site = trace.call_of(activity).and_then(|call| call.site).map(|site| trace.name(site));
        add(json!({
            "ph": "X", "pid": process, "tid": track, "name": label_of(trace, activity),
            "ts": microseconds(activity.start - origin), "dur": microseconds(activity.duration()),
            "args": {"bytes": bytes, "gb_per_s": bytes.map(|bytes| bytes as f64 / activity.duration() as f64), "site": site},
        }));
    }
    text + "\n]}\n"
}
