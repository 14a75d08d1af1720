//! What `busway compare` shows, for two machines and for many.

use busway_analysis::{
    Verdict,
    compare::{Change, Comparison},
    fleet::Fleet,
};
use busway_data::cases;

use crate::{Block, Document, Render, bench::case_name, counted, or_blank};

impl Render for Comparison {
    fn document(&self) -> Document {
        let mut document = Document::default();
        self.explanation.iter().for_each(|sentence| document.sentence(sentence));
        let [first, second] = &self.files;
        let unknown = |value: &Option<String>| value.clone().unwrap_or("unknown".to_owned());
        let differences = self
            .differences
            .iter()
            .map(|row| vec![row.what.clone(), unknown(&row.values[0]), unknown(&row.values[1])]);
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
                "Within their noise: {}.",
                counted(self.unchanged_cases, "case")
            ));
        }
        document
    }
}

impl Render for Fleet {
    fn document(&self) -> Document {
        let mut document = Document::default();
        let machines = counted(self.groups.iter().map(|group| group.machines).sum(), "machine");
        let mut odd: Vec<_> = self.outliers.iter().map(|outlier| &outlier.file).collect();
        odd.dedup();
        let kinds = counted(self.groups.len(), "kind");
        document.0.push(match odd.len() {
            0 if !self.unreadable.is_empty() => Block::Verdict(
                Verdict::CannotTell,
                format!(
                    "Cannot tell: {} could not be read in full. In the rest, nothing stands out among {machines}.",
                    counted(self.unreadable.len(), "input")
                ),
            ),
            0 => Block::Verdict(
                Verdict::Healthy,
                format!("None of {machines} stands out, in {kinds} of hardware."),
            ),
            1 => Block::Verdict(
                Verdict::Faulty,
                format!("{} stands out among {machines}, in {kinds} of hardware.", odd[0]),
            ),
            count => Block::Verdict(
                Verdict::Faulty,
                format!("{count} of {machines} stand out, in {kinds} of hardware."),
            ),
        });
        let outliers = self.outliers.iter().map(|outlier| {
            vec![
                outlier.file.clone(),
                (outlier.group + 1).to_string(),
                or_blank(outlier.gpu),
                outlier.reason.clone(),
            ]
        });
        document.table(&["machine", "group", "GPU", ""], outliers);
        let groups = self.groups.iter().enumerate().map(|(index, group)| {
            let hardware = format!(
                "{}: {} × {}",
                index + 1,
                group.usual_gpus,
                group.gpu.as_deref().unwrap_or("unknown GPU")
            );
            let rate = |case| or_blank(group.median_gb_per_s.get(case));
            let machines = busway_data::Count(group.machines as u64).to_string();
            vec![
                hardware,
                or_blank(group.cpu.as_ref()),
                machines,
                or_blank(group.usual_link),
                rate(cases::UP_PINNED),
                rate(cases::DOWN_PINNED),
            ]
        });
        document.table(&["group", "CPU", "machines", "link", "pinned up", "pinned down"], groups);
        document.table(
            &["not read in full", ""],
            self.unreadable.iter().map(|file| vec![file.file.clone(), file.reason.clone()]),
        );
        document
    }
}
