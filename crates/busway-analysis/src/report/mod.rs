//! `busway report`: from traces to a verdict, ranked fixes and what each would gain.

mod before_after;
mod buffers;
mod ceiling;
mod findings;
mod host;
mod migrations;
mod replay;
mod selection;
mod totals;
mod waste;
mod what_if;

use std::collections::BTreeMap;

use busway_data::{
    Bytes, Link, Nanos, Rate,
    trace::{Source, Trace},
};
use serde::Serialize;

pub use before_after::BeforeAfter;
pub use buffers::{Buffers, KernelTraffic, Request, Traffic};
pub use ceiling::{Basis, Ceiling, pinned_rate_of, pinned_rate_on};
pub use findings::Finding;
pub use selection::Selection;
pub use totals::{Copies, Device, Split};
pub use waste::Contents;
pub use what_if::{Hardware, Prediction, WhatIf};

/// The largest size of each class but the last.
const SIZE_CLASSES: [u64; 4] = [4 << 10, what_if::SMALL, 4 << 20, 64 << 20];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Bound {
    TransferBound,
    ComputeBound,
    CommunicationBound,
    HostBound,
    NoGpuWork,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Report {
    pub verdict: Bound,
    /// The file that the verdict, findings and predictions are about: of several, the straggler.
    pub file: String,
    pub files: usize,
    pub source: Source,
    /// Of that file's busiest GPU, in the steady state.
    pub split: Split,
    pub warm_up_ns: i64,
    /// Of every file.
    pub devices: Vec<Device>,
    pub ceiling: Ceiling,
    pub copy_classes: Vec<CopyClass>,
    /// Of a recording with `--contents`.
    pub contents: Option<Contents>,
    /// Of a recording with `--counters`, whose times leave out the GPU's idle time.
    pub buffers: Option<Buffers>,
    pub findings: Vec<Finding>,
    pub what_if: WhatIf,
    pub overlap_is_worthless: bool,
    #[serde(skip)]
    pub overlap_gains_both_ways: bool,
    pub hardware: Vec<Hardware>,
    pub warnings: Vec<String>,
    /// The files that lack some or all of their GPU's work.
    #[serde(skip)]
    pub incomplete_files: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct CopyClass {
    pub direction: &'static str,
    pub host: &'static str,
    pub crosses_the_link: bool,
    /// `None` where sizes were not recorded.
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

impl Report {
    /// Why the trace fails a limit, in percent, on exposed copies with the host.
    pub fn gate_failure(&self, limit: f64) -> Option<String> {
        let share = |device: &Device| {
            100.0 * device.host_copy_exposed_ns as f64 / device.span_ns.max(1) as f64
        };
        match self.devices.iter().map(share).reduce(f64::max) {
            _ if self.buffers.is_some() => Some(
                "a recording with --counters has no true span to hold against --fail-above. Record without it".to_owned(),
            ),
            None => Some("there is no GPU work to hold against --fail-above".to_owned()),
            Some(worst) if worst > limit => {
                Some(format!("exposed copies take {worst:.1}% of the span, which is above {limit}%"))
            }
            Some(_) => self.incomplete_files.first().map(|file| {
                format!("{file} lacks some or all of its GPU work, so --fail-above cannot pass. Record it again")
            }),
        }
    }
}

/// `pinned_rate` is the link's, if known, and `links` are the ones to predict on, if not the usual.
pub fn report(file: &str, trace: &Trace, pinned_rate: Option<Rate>, links: &[Link]) -> Report {
    let steady = &trace.activities[selection::warm_up(&trace.activities)..];
    let warm_up = steady.first().map_or(0, |first| first.start - trace.origin());
    let errands = host::errands(trace, steady);
    let ceiling = Ceiling::of(trace, pinned_rate);
    let bandwidths = buffers::Bandwidths::of(trace, ceiling);
    let mut devices = totals::devices(trace, steady, &errands);
    let crossing = devices
        .iter_mut()
        .map(|device| bandwidths.move_crossing_to_transfers(trace, device))
        .fold(0, i64::saturating_add);
    let split = devices
        .iter()
        .map(|device| device.split)
        .max_by_key(|split| split.compute_ns + split.transfer_ns)
        .unwrap_or_default();
    let shares = [
        (split.host_ns, Bound::HostBound),
        (split.communication_ns, Bound::CommunicationBound),
        (split.transfer_ns, Bound::TransferBound),
        (split.compute_ns, Bound::ComputeBound),
    ];

    let replay = replay::Replay::new(trace, steady, &errands);
    let trials = what_if::Trials {
        replay: &replay,
        activities: steady,
        errands: &errands,
        rate: ceiling.rate,
        warm_up,
    };
    let mut what_if = trials.fixes();
    what_if.resident.span_ns = what_if.resident.span_ns.saturating_sub(crossing).max(warm_up);
    let overlap = trials.overlap(&what_if);
    Report {
        verdict: shares
            .into_iter()
            .max_by_key(|share| share.0)
            .filter(|_| !steady.is_empty())
            .map_or(Bound::NoGpuWork, |share| share.1),
        file: file.to_owned(),
        files: 1,
        source: trace.source,
        findings: findings::all(&findings::Evidence {
            trace,
            trials: &trials,
            what_if: &what_if,
            overlap,
            ceiling,
            bandwidths,
            split,
        }),
        overlap_is_worthless: overlap.is_worthless,
        overlap_gains_both_ways: overlap.gains_both_ways,
        hardware: trials.hardware(links),
        copy_classes: copy_classes(trace),
        contents: Contents::of(trace),
        buffers: Buffers::of(trace, bandwidths),
        warnings: trace.warnings.iter().map(|warning| format!("{file}: {warning}")).collect(),
        incomplete_files: Vec::from_iter(
            (trace.is_incomplete || devices.is_empty()).then(|| file.to_owned()),
        ),
        warm_up_ns: warm_up,
        split,
        devices,
        ceiling,
        what_if,
    }
}

/// Joins the ranks of one job, and gives the straggler's place. The others wait for it inside their
/// collectives, so it is the one that spends the longest outside them.
pub fn of_job(mut ranks: Vec<Report>) -> Option<(Report, usize)> {
    let own_time = |rank: &Report| rank.split.span() - rank.split.communication_ns;
    let straggler = (0..ranks.len()).rev().max_by_key(|&index| own_time(&ranks[index]))?;
    let mut devices = Vec::new();
    for (index, rank) in ranks.iter().enumerate() {
        let numbered = |device: &Device| Device {
            rank: device.rank.or((ranks.len() > 1).then_some(index as u32)),
            ..device.clone()
        };
        devices.extend(rank.devices.iter().map(numbered));
    }
    devices.sort_by_key(|device| (device.rank, device.id));
    let (files, warnings) =
        (ranks.len(), ranks.iter().flat_map(|rank| rank.warnings.clone()).collect());
    let incomplete_files = ranks.iter().flat_map(|rank| rank.incomplete_files.clone()).collect();
    Some((
        Report { devices, files, warnings, incomplete_files, ..ranks.swap_remove(straggler) },
        straggler,
    ))
}

fn copy_classes(trace: &Trace) -> Vec<CopyClass> {
    let mut classes = BTreeMap::new();
    for (activity, copy) in
        trace.activities.iter().filter_map(|activity| Some((activity, activity.copy()?)))
    {
        let (size, class) = (
            copy.bytes.map(Bytes),
            copy.bytes.map(|bytes| SIZE_CLASSES.partition_point(|&limit| limit < bytes)),
        );
        let class = classes.entry((copy.direction, copy.host, class)).or_insert(CopyClass {
            direction: copy.direction.id(),
            host: copy.host.id(),
            crosses_the_link: copy.direction.crosses_the_link(),
            smallest: size,
            largest: size,
            copies: Copies::default(),
        });
        (class.smallest, class.largest) = (class.smallest.min(size), class.largest.max(size));
        class.copies.add(activity);
    }
    classes.into_values().collect()
}

/// The span that a replay gives with nothing changed and nothing discounted, which must be the trace's own.
#[doc(hidden)]
pub fn replayed_span(trace: &Trace) -> i64 {
    let errands = host::errands(trace, &trace.activities);
    replay::Replay::new(trace, &trace.activities, &errands)
        .span_discounting(0.0, |_, _| replay::Edit::Keep)
}
