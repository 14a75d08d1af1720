//! A report as a document.

use std::cmp::Reverse;

use busway_analysis::report::{Basis, Bound, CopyClass, Device, MIN_SAVING, Report};
use busway_data::{
    Bytes, Count,
    trace::{Direction, HostMemory},
};

use super::{buffers, findings::callouts, history, predictions, verdict::headline};
use crate::{
    document::{Block, Chart, Document, Render, Shares, Timeline},
    format::{counted, or_blank, percent, range, time, truncated},
};

const MAX_SITE_ROWS: usize = 30;
const MAX_SITE_CHARACTERS: usize = 200;

fn device_row(device: &Device) -> (String, [i64; 4]) {
    let (split, rank) = (device.split, or_blank(device.rank.map(|rank| format!("rank {rank}, "))));
    let times = [split.compute_ns, split.transfer_ns, split.communication_ns, split.host_ns];
    (format!("{rank}GPU {}", device.id), times)
}

/// The table by source line and the flame graph, which only a page has room for.
fn add_sources(document: &mut Document, report: &Report) {
    let sites = report.findings.iter().flat_map(|finding| {
        finding.occurrences.sites.iter().map(|(site, cost)| (*cost, finding.id(), site))
    });
    let mut sites = Vec::from_iter(sites);
    sites.sort_by_key(|site| Reverse(site.0));
    if !sites.is_empty() {
        document.heading("By source line");
    }
    let row = |&(cost, id, site): &(i64, &str, &String)| {
        let share = percent(report.split.share_of(cost));
        vec![id.to_owned(), time(cost), share, truncated(site, MAX_SITE_CHARACTERS)]
    };
    document.table(
        &["finding", "time", "of the span", "site"],
        sites.iter().take(MAX_SITE_ROWS).map(row),
    );
    if !report.idle_stacks.is_empty() {
        document.heading("What the host ran while the GPU was idle");
        document.0.push(Block::FlameGraph(report.idle_stacks.clone()));
    }
}

fn copy_row(report: &Report, class: &CopyClass) -> Vec<String> {
    let sizes = class
        .smallest
        .zip(class.largest)
        .map(|(least, most)| range(least.to_string(), most.to_string()));
    let share = class
        .rate()
        .filter(|_| class.crosses_the_link)
        .map(|rate| percent(rate.0 / report.ceiling.rate.0));
    vec![
        format!(
            "{} {}",
            class.direction.id(),
            if class.host == HostMemory::None { "" } else { class.host.id() }
        ),
        sizes.unwrap_or("not recorded".to_owned()),
        Count(class.copies.count).to_string(),
        or_blank(class.largest.map(|_| Bytes(class.copies.bytes))),
        time(class.copies.dur_ns),
        or_blank(class.rate()),
        or_blank(share),
    ]
}

fn rate_chart(report: &Report, direction: Direction, title: &str) -> Option<Block> {
    let classes: Vec<_> =
        report.copy_classes.iter().filter(|class| class.direction == direction).collect();
    let point = |class: &&CopyClass| {
        Some((Bytes(class.copies.bytes / class.copies.count.max(1)), class.rate()?))
    };
    let lines = classes.chunk_by(|a, b| a.host == b.host).map(|line| {
        (line[0].host.id().to_owned(), line.iter().filter_map(point).collect::<Vec<_>>())
    });
    let lines: Vec<_> = lines.filter(|line| !line.1.is_empty()).collect();
    (!lines.is_empty()).then(|| {
        Block::Chart(Chart {
            title: title.to_owned(),
            limit: Some(report.ceiling.rate),
            limit_name: "pinned PCIe throughput",
            lines,
        })
    })
}

/// The report, with a timeline under its verdict if there is one.
pub fn document(report: &Report, timeline: Option<Timeline>) -> Document {
    let (verdict, answer) = headline(report);
    let mut document = Document(vec![Block::Verdict(verdict, answer)]);
    if report.verdict == Bound::NoGpuWork {
        return document;
    }
    let is_page = timeline.is_some();
    let rows = report.devices.iter().map(device_row).collect();
    document.0.push(Block::Shares(Shares { rows }));
    if report.files > 1 {
        document.sentence(format!(
            "Of {}, the straggler is {}. The verdict and all below are about it.",
            counted(report.files, "rank"),
            report.file
        ));
    }
    if report.warm_up_ns > 0 {
        document.sentence(format!(
            "The first {} is warm-up, which only the table of copies and the timeline include.",
            time(report.warm_up_ns)
        ));
    }
    if report.split.share_of(report.split.overhead_ns) >= MIN_SAVING {
        document.sentence(format!(
            "Recording added an estimated {} of idle time, which is left out.",
            time(report.split.overhead_ns)
        ));
    }
    if report.buffers.is_some() {
        document.sentence(buffers::WITHOUT_IDLE_TIME);
    }
    history::add(&mut document, &report.history, is_page);
    document.0.extend(timeline.map(Block::Timeline));
    if report.findings.is_empty() {
        document.sentence(format!(
            "No fix that busway knows would save {} of the time.",
            percent(MIN_SAVING)
        ));
    } else {
        document.heading("What to fix");
        document.0.push(Block::Findings(callouts(report)));
    }
    if is_page {
        add_sources(&mut document, report);
    }
    if let Some(counted) = &report.buffers {
        buffers::add(&mut document, counted);
    }
    if !report.copy_classes.is_empty() {
        let basis = match report.ceiling.basis {
            Basis::Given => "as given",
            Basis::Measured => "measured after the run",
            Basis::Trace => "from the trace's pinned copies",
            Basis::Assumed => "assumed; set it with --pinned-rate or --machine",
        };
        document.heading(format!(
            "Copies, against a PCIe bandwidth of {} ({basis})",
            report.ceiling.rate
        ));
        document.table(
            &["", "sizes", "count", "bytes", "time", "throughput", "of PCIe"],
            report.copy_classes.iter().map(|class| copy_row(report, class)),
        );
        if let Some(contents) = report.contents {
            document.sentence(format!(
                "Of {} copied between host and device, {} was hashed.",
                Bytes(contents.copied_bytes),
                Bytes(contents.hashed_bytes)
            ));
        }
        document.0.extend(
            [
                (Direction::HostToDevice, "Host-to-device (H2D)"),
                (Direction::DeviceToHost, "Device-to-host (D2H)"),
            ]
            .iter()
            .filter_map(|&(direction, title)| rate_chart(report, direction, title)),
        );
    }
    if report.buffers.is_none() {
        predictions::add(&mut document, report);
    }
    document
}

impl Render for Report {
    fn document(&self) -> Document {
        document(self, None)
    }
}
