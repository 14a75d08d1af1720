//! Builds a trace's timeline, merging spans where needed to keep the page small.

use std::collections::BTreeMap;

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
    pub fn of(trace: &Trace) -> Self {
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
            // An activity that starts within `resolution` of a span's start is merged into it.
            let resolution = if activities.len() > most { span / most as i64 + 1 } else { 0 };
            let mut spans: Vec<Span> = Vec::new();
            for activity in activities {
                let (start, end) = (activity.start - origin, activity.end - origin);
                if let Some(last) = spans.last_mut().filter(|last| start - last.start < resolution)
                {
                    *last = Span {
                        end: last.end.max(end),
                        idle: last.idle + (start - last.end).max(0),
                        label: 0,
                        ..*last
                    };
                    continue;
                }
                let label = match labels.len() < MAX_LABELS {
                    true => *label_indexes.entry(label_of(trace, activity)).or_insert_with_key(
                        |label| {
                            labels.push(label.clone());
                            labels.len() - 1
                        },
                    ),
                    false => label_indexes.get(&label_of(trace, activity)).copied().unwrap_or(0),
                };
                spans.push(Span { start, end, idle: 0, label });
            }
            lanes.push(Lane { title: format!("GPU {device}: {}", LANES[kind]), kind, spans });
        }
        Self { span, labels, lanes }
    }
}
