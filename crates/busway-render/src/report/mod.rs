//! `busway report`'s answer.

mod before_after;
mod buffers;
mod perfetto;
mod timeline;

use busway_analysis::{
    Finding, Fix, Verdict,
    report::{Basis, Bound, CopyClass, Device, Report},
};
use busway_data::{Bytes, Count, Nanos};

pub(crate) use perfetto::is_export;
pub use perfetto::to_perfetto;
pub use timeline::Timeline;

use crate::{Block, Document, Render, counted, document::Chart, or_blank};

const BAR_CELLS: i64 = 24;
const PARTS: [(&str, char); 4] =
    [("compute", '█'), ("transfers", '▓'), ("GPU to GPU", '▒'), ("idle", '·')];

fn time(nanoseconds: i64) -> String {
    Nanos(nanoseconds.max(0) as u64).to_string()
}

fn percent(part: i64, whole: i64) -> String {
    busway_analysis::percent(part as f64 / whole.max(1) as f64)
}

fn times_as_fast(before: i64, after: i64) -> String {
    match before as f64 / after.max(1) as f64 {
        1e4.. => "over 10,000×".to_owned(),
        ratio => format!("{ratio:.2}×"),
    }
}

fn range(least: String, most: String) -> String {
    if least == most { least } else { format!("{least} to {most}") }
}

fn sentence(report: &Report) -> (Verdict, String) {
    let split = report.split;
    let of_span = |part| format!("{} of {}", percent(part, split.span()), time(split.span()));
    let bus = format!("Transfers take {}.", percent(split.transfer_ns, split.span()));
    let cause = if report.buffers.is_some() { "the link" } else { "copies" };
    match report.verdict {
        Bound::TransferBound => (
            Verdict::Limited,
            format!("Transfer-bound: the GPU waits on {cause} for {}.", of_span(split.transfer_ns)),
        ),
        Bound::ComputeBound => (
            if report.findings.is_empty() { Verdict::Healthy } else { Verdict::Limited },
            format!("Compute-bound: the GPU computes for {}. {bus}", of_span(split.compute_ns)),
        ),
        Bound::CommunicationBound => (
            Verdict::Limited,
            format!(
                "Communication-bound: the GPU waits on other GPUs for {}. {bus}",
                of_span(split.communication_ns)
            ),
        ),
        Bound::HostBound => (
            Verdict::Limited,
            format!(
                "Host-bound: the GPU has no work from the CPU for {}. {bus}",
                of_span(split.host_ns)
            ),
        ),
        Bound::NoGpuWork => (
            Verdict::CannotTell,
            "There is no GPU work here. Record with GPU activity on, or widen the selection."
                .to_owned(),
        ),
    }
}

fn device_row(device: &Device) -> Vec<String> {
    let split = device.split;
    let parts = [split.compute_ns, split.transfer_ns, split.communication_ns, split.host_ns];
    let (mut bar, mut reached) = (Vec::new(), 0);
    for (part, (_, mark)) in parts.iter().zip(PARTS) {
        reached += part;
        bar.resize(
            (BAR_CELLS as f64 * reached as f64 / split.span().max(1) as f64).round() as usize,
            mark,
        );
    }
    let rank = or_blank(device.rank.map(|rank| format!("rank {rank}, ")));
    let mut row =
        vec![format!("{rank}GPU {}", device.id), String::from_iter(bar), time(split.span())];
    row.extend(parts.map(|part| percent(part, split.span())));
    row
}

fn copy_row(report: &Report, class: &CopyClass) -> Vec<String> {
    let sizes = class
        .smallest
        .zip(class.largest)
        .map(|(least, most)| range(least.to_string(), most.to_string()));
    let share = class
        .rate()
        .filter(|_| class.crosses_the_link)
        .map(|rate| busway_analysis::percent(rate.0 / report.ceiling.rate.0));
    vec![
        format!("{} {}", class.direction, if class.host == "none" { "" } else { class.host }),
        sizes.unwrap_or("not recorded".to_owned()),
        Count(class.copies.count).to_string(),
        or_blank(class.largest.map(|_| Bytes(class.copies.bytes))),
        time(class.copies.dur_ns),
        or_blank(class.rate()),
        or_blank(share),
    ]
}

fn rate_chart(report: &Report, direction: &str, title: &str) -> Option<Block> {
    let classes: Vec<_> =
        report.copy_classes.iter().filter(|class| class.direction == direction).collect();
    let point = |class: &&CopyClass| {
        Some((Bytes(class.copies.bytes / class.copies.count.max(1)), class.rate()?))
    };
    let lines = classes
        .chunk_by(|a, b| a.host == b.host)
        .map(|line| (line[0].host.to_owned(), line.iter().filter_map(point).collect::<Vec<_>>()));
    let lines: Vec<_> = lines.filter(|line| !line.1.is_empty()).collect();
    (!lines.is_empty()).then(|| {
        Block::Chart(Chart {
            title: title.to_owned(),
            limit: Some(report.ceiling.rate),
            limit_name: "the link, pinned",
            lines,
        })
    })
}

fn findings(report: &Report) -> Vec<Finding> {
    let at = |site: &String| Fix { purpose: "At".to_owned(), command: site.clone() };
    let drawn = report.findings.iter().map(|finding| Finding {
        id: finding.id,
        verdict: Verdict::Limited,
        headline: finding.evidence.clone(),
        detail: format!(
            "Predicted saving: {} ({}). {} [{}]",
            time(finding.saving_ns),
            percent(finding.saving_ns, report.split.span()),
            finding.advice,
            finding.id
        ),
        fixes: finding.sites.iter().map(at).chain(finding.fixes.clone()).collect(),
    });
    drawn.collect()
}

fn add_predictions(document: &mut Document, report: &Report) {
    let what_if = &report.what_if;
    let steady = |span: i64| span - report.warm_up_ns;
    let now = steady(what_if.unchanged.span_ns);
    let row = |name: &str, span| {
        vec![name.to_owned(), time(steady(span)), times_as_fast(now, steady(span))]
    };
    let fixes = [
        ("busway run, with no change to the code", what_if.run),
        ("pin host memory", what_if.pin),
        ("pin, and overlap copies with kernels", what_if.overlap),
        ("batch small copies", what_if.batch),
        ("defer reading results back", what_if.defer),
        ("keep data on the GPU", what_if.resident),
    ];
    let gains = |span: i64| (steady(span) as f64) < 0.99 * now as f64;
    let fixes =
        fixes.iter().filter(|fix| gains(fix.1.span_ns)).map(|fix| row(fix.0, fix.1.span_ns));
    document.heading("What if (predicted, by replaying the trace)");
    document.table(
        &["change", "time", "speed-up"],
        [row("none, without the profiler", what_if.unchanged.span_ns)].into_iter().chain(fixes),
    );
    if report.overlap_is_worthless && !report.copy_classes.is_empty() {
        document.sentence(if report.overlap_gains_both_ways {
            "The copies dwarf the kernels, so overlap gains only by copying both ways at once."
        } else {
            "Overlap is worthless here: of kernels and copies, one side dwarfs the other."
        });
    }
    let hardware = report.hardware.iter().map(|other| match other.longest_span_ns {
        None => row(&other.name, other.span_ns),
        Some(longest) => {
            let [least, most] = [other.span_ns, longest].map(steady);
            vec![
                other.name.clone(),
                range(time(least), time(most)),
                range(times_as_fast(now, most), times_as_fast(now, least)),
            ]
        }
    });
    document.table(&["the same code on", "time", "speed-up"], hardware);
}

/// The report, with a timeline under its verdict if there is one.
pub fn document(report: &Report, timeline: Option<Timeline>) -> Document {
    let (verdict, answer) = sentence(report);
    let mut document = Document(vec![Block::Verdict(verdict, answer)]);
    if report.verdict == Bound::NoGpuWork {
        return document;
    }
    let parts = PARTS.map(|(name, mark)| format!("{mark} {name}"));
    let header: Vec<_> =
        ["", "", "span"].into_iter().chain(parts.iter().map(String::as_str)).collect();
    document.table(&header, report.devices.iter().map(device_row));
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
    if report.buffers.is_some() {
        document.sentence(buffers::WITHOUT_IDLE_TIME);
    }
    document.0.extend(timeline.map(Block::Timeline));
    if report.findings.is_empty() {
        document.sentence("No fix that busway knows would save 2% of the time.");
    } else {
        document.heading("What to fix");
        document.0.push(Block::Findings(findings(report)));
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
        document.heading(format!("Copies, against a link of {} ({basis})", report.ceiling.rate));
        document.table(
            &["", "sizes", "count", "bytes", "time", "rate", "of the link"],
            report.copy_classes.iter().map(|class| copy_row(report, class)),
        );
        if let Some(contents) = report.contents {
            document.sentence(format!(
                "Of {} copied with the host, {} was hashed.",
                Bytes(contents.copied_bytes),
                Bytes(contents.hashed_bytes)
            ));
        }
        document.0.extend(
            [("HtoD", "Host to GPU"), ("DtoH", "GPU to host")]
                .iter()
                .filter_map(|(way, title)| rate_chart(report, way, title)),
        );
    }
    if report.buffers.is_none() {
        add_predictions(&mut document, report);
    }
    document
}

impl Render for Report {
    fn document(&self) -> Document {
        document(self, None)
    }
}
