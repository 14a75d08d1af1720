//! Builds a trace's timeline, merging spans where needed to keep the page small.

use std::collections::BTreeMap;

use busway_analysis::report::{Report, typical_step};
use busway_data::{
    Bytes,
    trace::{Activity, Direction, Trace, Work},
};

use crate::{
    document::{Lane, Span, Timeline},
    format::or_blank,
};

/// At up to 30 characters each, these and the labels keep a page under 10 MB.
const MAX_SPANS: usize = 200_000;
const MAX_FINDING_SPANS: usize = 5_000;
const MAX_LABELS: usize = 4_000;
const LABEL_CHARACTERS: usize = 100;
const MAX_LANES: usize = 256;

pub const LANES: [&str; 5] = ["H2D copies", "D2H copies", "kernels", "GPU to GPU", "other"];

pub fn lane_of(activity: &Activity) -> usize {
    match (activity.kind, activity.copy().map(|copy| copy.direction)) {
        (_, Some(Direction::HostToDevice | Direction::MigrationToDevice)) => 0,
        (_, Some(Direction::DeviceToHost | Direction::MigrationToHost)) => 1,
        (Work::Kernel, _) => 2,
        (Work::Collective, _) | (_, Some(Direction::Peer | Direction::MigrationToPeer)) => 3,
        _ => 4,
    }
}

pub fn label_of(trace: &Trace, activity: &Activity) -> String {
    match activity.kind {
        Work::Copy(copy) => format!(
            "{}/{} {}",
            copy.direction.id(),
            copy.host.id(),
            or_blank(copy.bytes.map(Bytes))
        ),
        Work::Memset => "memset".to_owned(),
        _ => trace.name(activity.name).chars().take(LABEL_CHARACTERS).collect(),
    }
}

impl Timeline {
    pub fn of(trace: &Trace, report: &Report) -> Self {
        let origin = trace.origin();
        let span = trace.activities.iter().map(|activity| activity.end - origin).max().unwrap_or(0);
        let mut by_lane = BTreeMap::<_, Vec<_>>::new();
        trace.activities.iter().for_each(|activity| {
            by_lane.entry((activity.device, lane_of(activity))).or_default().push(activity)
        });
        let most = MAX_SPANS / by_lane.len().clamp(1, MAX_LANES);

        let (mut labels, mut label_indexes) = (vec!["several".to_owned()], BTreeMap::new());
        let mut lanes = Vec::new();
        for ((device, kind), activities) in by_lane.into_iter().take(MAX_LANES) {
            let times = activities.iter().map(|it| [it.start - origin, it.end - origin]);
            let spans = merged(times, span, most, |index| {
                let label = label_of(trace, activities[index]);
                match labels.len() < MAX_LABELS {
                    true => *label_indexes.entry(label).or_insert_with_key(|label| {
                        labels.push(label.clone());
                        labels.len() - 1
                    }),
                    false => label_indexes.get(&label).copied().unwrap_or(0),
                }
            });
            lanes.push(Lane { title: format!("GPU {device}: {}", LANES[kind]), kind, spans });
        }
        let findings = report.findings.iter().map(|finding| {
            labels.push(finding.id().to_owned());
            let times = finding.occurrences.spans.0.iter().map(|times| times.map(|it| it - origin));
            let spans = merged(times, span, MAX_FINDING_SPANS, |_| labels.len() - 1);
            Lane { title: finding.id().to_owned(), kind: 0, spans }
        });
        let findings = findings.collect();
        let typical_step = typical_step(trace).map(|step| step.map(|it| (it - origin).max(0)));
        Self { span, labels, lanes, typical_step, findings }
    }
}

/// Makes at most `most` spans of sorted times within `whole`, by merging those that start close
/// together. `label` gets the index of each time that starts a span.
fn merged(
    times: impl ExactSizeIterator<Item = [i64; 2]>,
    whole: i64,
    most: usize,
    mut label: impl FnMut(usize) -> usize,
) -> Vec<Span> {
    let resolution = if times.len() > most { whole / most as i64 + 1 } else { 0 };
    let mut spans: Vec<Span> = Vec::new();
    for (index, [start, end]) in times.enumerate() {
        match spans.last_mut().filter(|last| start - last.start < resolution) {
            Some(last) => {
                let idle = last.idle + (start - last.end).max(0);
                *last = Span { end: last.end.max(end), idle, label: 0, ..*last };
            }
            None => spans.push(Span { start, end, idle: 0, label: label(index) }),
        }
    }
    spans
}
