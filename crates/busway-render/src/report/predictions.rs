//! What each fix, and other hardware, would gain.

use busway_analysis::report::{Interconnect, Report};

use crate::{
    document::Document,
    format::{joined, range, time, times_as_fast},
    message::Describe,
};

impl Describe for Interconnect {
    fn describe(&self) -> String {
        match self {
            Self::Pcie(link) => link.to_string(),
            Self::NvlinkC2c => "NVLink-C2C".to_owned(),
            Self::UnifiedMemory => "unified memory".to_owned(),
        }
    }
}

pub fn add(document: &mut Document, report: &Report) {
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
            "The copies take far longer than the kernels, so overlap gains only by running H2D and D2H copies at once."
        } else {
            "Overlap would gain almost nothing here: either the kernels or the copies take nearly all the time."
        });
    }
    let (same, different): (Vec<_>, Vec<_>) = report.hardware.iter().partition(|other| {
        let spans = [other.span_ns, other.longest_span_ns.unwrap_or(other.span_ns)];
        spans.iter().all(|&span| (steady(span) - now).abs() <= now / 100)
    });
    let hardware = different.into_iter().map(|other| match other.longest_span_ns {
        None => row(&other.interconnect.describe(), other.span_ns),
        Some(longest) => {
            let [least, most] = [other.span_ns, longest].map(steady);
            vec![
                other.interconnect.describe(),
                range(time(least), time(most)),
                range(times_as_fast(now, most), times_as_fast(now, least)),
            ]
        }
    });
    document.table(&["the same code on", "time", "speed-up"], hardware);
    if !same.is_empty() {
        let names = joined(same.iter().map(|other| other.interconnect.describe()), ", ");
        document.sentence(format!("The time would change by under 1% on {names}."));
    }
}
