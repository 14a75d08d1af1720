//! Two traces, side by side.

use busway_analysis::{
    Verdict,
    report::{BeforeAfter, Report},
};

use super::verdict::headline;
use crate::{
    document::{Block, Document, Render},
    format::{time, times_as_fast},
};

impl Render for BeforeAfter {
    fn document(&self) -> Document {
        let (before, after) = (self.before.split.span(), self.after.split.span());
        let answer = match before.min(after) {
            0 => (Verdict::CannotTell, "One of the traces has no GPU work.".to_owned()),
            _ if after <= before => (
                Verdict::Healthy,
                format!(
                    "{} is {} as fast as {}.",
                    self.after.file,
                    times_as_fast(before, after),
                    self.before.file
                ),
            ),
            _ => (
                Verdict::Limited,
                format!(
                    "{} takes {} as long as {}.",
                    self.after.file,
                    times_as_fast(after, before),
                    self.before.file
                ),
            ),
        };
        let mut document = Document(vec![Block::Verdict(answer.0, answer.1)]);
        let row = |name: &str, part: fn(&Report) -> i64| {
            vec![name.to_owned(), time(part(&self.before)), time(part(&self.after))]
        };
        document.table(
            &["", "before", "after"],
            [
                row("span", |report| report.split.span()),
                row("compute", |report| report.split.compute_ns),
                row("transfers", |report| report.split.transfer_ns),
                row("GPU to GPU", |report| report.split.communication_ns),
                row("idle", |report| report.split.host_ns),
                row("warm-up, left out", |report| report.warm_up_ns),
            ],
        );
        if self.before.buffers.is_some() != self.after.buffers.is_some() {
            document.sentence("Only one was recorded with --counters, which leaves out idle time, so their spans are not comparable.");
        }
        document.sentence(format!("Before: {}", headline(&self.before).1));
        document.sentence(format!("After: {}", headline(&self.after).1));
        for (label, ids) in
            [("Fixed", &self.fixed), ("Still there", &self.remaining), ("New", &self.new)]
        {
            if !ids.is_empty() {
                document.sentence(format!("{label}: {}.", ids.join(", ")));
            }
        }
        document
    }
}
