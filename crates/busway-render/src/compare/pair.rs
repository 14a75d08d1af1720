//! A comparison of two machines.

use busway_analysis::compare::{Change, Comparison, Difference};
use busway_data::cases;
use serde::Serialize;

use super::explanation::explanation;
use crate::{
    bench::case_name,
    document::{Document, Render},
    format::{counted, or_blank},
    json::{ToJson, object},
};

impl Render for Comparison {
    fn document(&self) -> Document {
        let mut document = Document::default();
        explanation(self).into_iter().for_each(|sentence| document.sentence(sentence));
        let [first, second] = &self.files;
        let differences = self.differences.iter().map(|difference| {
            let (what, values) = cells(difference);
            [what]
                .into_iter()
                .chain(values.map(|value| value.unwrap_or("unknown".to_owned())))
                .collect()
        });
        document.table(&["", first, second], differences);

        let row = |change: &Change| {
            let figure = |side: usize| match cases::is_latency(&change.key.case) {
                true => change.times[side].to_string(),
                false => or_blank(change.bytes[side].per(change.times[side])),
            };
            let place = or_blank(change.key.gpu.map(|gpu| format!("GPU {gpu}: ")));
            let sizes = (change.bytes[0] != change.bytes[1]).then(|| {
                format!("at {} and {}", change.bytes[0].binary(), change.bytes[1].binary())
            });
            vec![
                place + &case_name(&change.key),
                figure(0),
                figure(1),
                format!("{:.2}×", change.ratio),
                or_blank(sizes),
            ]
        };
        document.table(&["", first, second, "speed", ""], self.changes.iter().map(row));
        if self.unchanged_cases > 0 {
            document.sentence(format!(
                "Unchanged within noise: {}.",
                counted(self.unchanged_cases, "case")
            ));
        }
        document
    }
}

impl ToJson for Comparison {
    fn to_json(&self) -> impl Serialize {
        let difference = |(what, values)| object! { what: what, values: values };
        object! {
            files: &self.files,
            explanation: explanation(self),
            differences: Vec::from_iter(self.differences.iter().map(cells).map(difference)),
            changes: &self.changes,
            unchanged_cases: self.unchanged_cases,
        }
    }
}

/// The name of a property, and its value on each machine where that is known.
fn cells(difference: &Difference) -> (String, [Option<String>; 2]) {
    fn text<T: ToString>(values: &[Option<T>; 2]) -> [Option<String>; 2] {
        values.each_ref().map(|value| value.as_ref().map(T::to_string))
    }
    match difference {
        Difference::GpuCount(counts) => ("GPUs".into(), text(&counts.map(Some))),
        Difference::Cpu(names) => ("CPU".into(), text(names)),
        Difference::UsableCores(counts) => ("usable cores".into(), text(counts)),
        Difference::NumaNodes(counts) => ("NUMA nodes".into(), text(counts)),
        Difference::IsVirtual(flags) => {
            ("virtual machine".into(), text(&flags.map(|is| Some(if is { "yes" } else { "no" }))))
        }
        Difference::Kernel(versions) => ("kernel".into(), text(versions)),
        Difference::Driver(versions) => ("driver".into(), text(versions)),
        Difference::Model(gpu, names) => (format!("GPU {gpu}: model"), text(names)),
        Difference::Link(gpu, links) => (format!("GPU {gpu}: link"), text(links)),
        Difference::Iommu(gpu, modes) => (
            format!("GPU {gpu}: IOMMU"),
            modes.map(|mode| Some(format!("{:?}", mode?).to_lowercase())),
        ),
        Difference::Verdict(gpu, verdicts) => {
            (format!("GPU {gpu}: verdict"), text(&verdicts.map(|verdict| Some(verdict.id()))))
        }
    }
}
