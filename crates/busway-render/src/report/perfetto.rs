//! A trace in the JSON that Perfetto opens, with the report's verdict and findings on it.

use busway_analysis::report::Report;
use busway_data::trace::Trace;
use serde_json::{Value, json};

use super::{
    findings, sentence,
    timeline::{LANES, label_of, lane_of},
};

pub fn to_perfetto(report: &Report, trace: &Trace) -> String {
    let origin = trace.origin();
    let microseconds = |nanoseconds: i64| nanoseconds as f64 / 1e3;
    let mut text = String::from("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n");
    text += &json!({"ph": "i", "s": "g", "ts": 0, "name": sentence(report).1}).to_string();
    let mut add = |event: Value| text.extend([",\n", &event.to_string()]);
    for finding in findings(report) {
        add(
            json!({"ph": "i", "s": "g", "ts": 0, "name": finding.headline, "args": {"detail": finding.detail}}),
        );
    }
    // Slices on one track must not cross, so each stream has its own.
    let mut tracks = std::collections::BTreeSet::new();
    for activity in &trace.activities {
        let (process, lane) = (u64::from(activity.device) + 1, lane_of(activity));
        let track = u64::from(activity.stream) * LANES.len() as u64 + lane as u64 + 1;
        if tracks.insert(track) {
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
