//! What `busway run` prints when its command ends.

use busway_data::{
    Bytes, Count, Nanos,
    run_summary::{Copies, LeftAlone, RunSummary},
};

use crate::document::{Document, Render};
use crate::format::counted;

impl Render for RunSummary {
    fn document(&self) -> Document {
        let mut document = Document::default();
        let taken = &self.taken_over;
        let kinds = [
            ("host-to-device (H2D)", taken.uploads),
            ("device-to-host (D2H)", taken.downloads),
            ("H2D straight from mapped files", taken.file_uploads),
            ("runs of short copies", taken.copies_in_runs),
            ("2D and 3D copies", taken.strided_copies),
            ("memcpy to or from pinned memory", taken.host_copies),
            ("memset of fresh buffers", taken.host_fills),
        ];
        let total = Copies {
            count: kinds.iter().map(|kind| kind.1.count).sum::<Count>(),
            bytes: kinds.iter().map(|kind| kind.1.bytes).sum::<Bytes>(),
            time: kinds.iter().map(|kind| kind.1.time).sum::<Nanos>(),
        };

        if total.count.0 > 0 {
            let (copies, bytes, rate) = (copies(total.count), total.bytes, rate(total));
            document.sentence(format!("busway took over {copies}: {bytes} at {rate}."));
        } else if !self.left_alone.is_empty() {
            document.sentence("busway took over no copies.");
        } else if self.cuda_processes.0 > 0 {
            document.sentence("busway saw the command start CUDA, but no copies.");
        } else if let Some(error) = &self.cuda_error {
            document.sentence(format!("busway had nothing to speed up: {error}."));
        } else {
            document.sentence(
                "busway had nothing to speed up: as far as it saw, the command never used CUDA.",
            );
            document.advice(
                "If a server, a sandbox or another user does the work, start that with",
                "busway env",
            );
        }

        let row = |(kind, copies): (&str, Copies)| {
            vec![kind.to_owned(), copies.count.to_string(), copies.bytes.to_string(), rate(copies)]
        };
        document.table(
            &["taken over", "copies", "bytes", "throughput"],
            kinds.into_iter().filter(|kind| kind.1.count.0 > 0).map(row),
        );
        let reason = |left: &LeftAlone| {
            vec![left.reason.clone(), left.count.to_string(), left.bytes.to_string()]
        };
        document.table(&["left alone", "copies", "bytes"], self.left_alone.iter().map(reason));
        let files = &self.mapped_files;
        document.table(
            &["from a mapped file, but not in place", "copies", "bytes"],
            files.not_in_place.iter().map(reason),
        );

        if files.pinned_bytes.0 > 0 {
            document
                .sentence(format!("It pinned {} of mapped files in place.", files.pinned_bytes));
        }
        let Copies { count, bytes, time } = self.pinned_allocations;
        if count.0 > 0 {
            let allocations = counted(count.0 as usize, "pinned allocation");
            document.sentence(format!("It made {allocations}: {bytes} in {time}."));
        }
        if self.unknown_entry_points.0 > 0 {
            document.sentence(
                "This driver returned copy functions that busway does not know. Copies through \
                 them ran unchanged, and are not counted.",
            );
        }
        match self.verification {
            Some(check) if check.different.0 > 0 => document.sentence(format!(
                "Verification FAILED for {}, made again without busway. Unless the program changes \
                 a buffer while copying it, this is a fault in busway or the hardware.",
                copies(check.different),
            )),
            Some(check) if check.equal.0 > 0 => {
                document.sentence(format!("Verified {}: every byte equal.", copies(check.equal)));
            }
            _ => {}
        }
        document
    }
}

fn copies(count: Count) -> String {
    format!("{count} {}", if count.0 == 1 { "copy" } else { "copies" })
}

fn rate(copies: Copies) -> String {
    copies.bytes.per(copies.time).map(|rate| rate.to_string()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use busway_data::run_summary::{MappedFiles, TakenOver, Verification};

    use super::*;
    use crate::to_text;

    #[test]
    fn the_answer_comes_first_and_bypasses_show() {
        let summary = RunSummary {
            cuda_processes: Count(1),
            taken_over: TakenOver {
                uploads: Copies {
                    count: Count(1200),
                    bytes: Bytes(8_000_000_000),
                    time: Nanos(160_000_000),
                },
                downloads: Copies {
                    count: Count(3),
                    bytes: Bytes(2_000_000_000),
                    time: Nanos(90_000_000),
                },
                ..Default::default()
            },
            left_alone: vec![LeftAlone {
                id: "small".into(),
                reason: "too small to gain".into(),
                count: Count(40),
                bytes: Bytes(160),
            }],
            verification: Some(Verification { equal: Count(1203), different: Count(0) }),
            ..Default::default()
        };
        let expected = "\
busway took over 1,203 copies: 10.0 GB at 40.0 GB/s.

  taken over             copies     bytes   throughput
  host-to-device (H2D)    1,200   8.00 GB    50.0 GB/s
  device-to-host (D2H)        3   2.00 GB    22.2 GB/s

  left alone          copies   bytes
  too small to gain       40   160 B

Verified 1,203 copies: every byte equal.
";
        assert_eq!(to_text(&summary.document()), expected);
    }

    #[test]
    fn mapped_files_and_pinned_allocations_show() {
        let copies = |count, bytes, time| Copies {
            count: Count(count),
            bytes: Bytes(bytes),
            time: Nanos(time),
        };
        let first_read = LeftAlone {
            id: "first-read".into(),
            reason: "read once".into(),
            count: Count(9),
            bytes: Bytes(3_000_000_000),
        };
        let summary = RunSummary {
            taken_over: TakenOver {
                file_uploads: copies(50, 5_000_000_000, 100_000_000),
                ..Default::default()
            },
            pinned_allocations: copies(1, 2_000_000_000, 90_000_000),
            mapped_files: MappedFiles {
                pinned_bytes: Bytes(1_000_000_000),
                not_in_place: vec![first_read],
            },
            ..Default::default()
        };
        let expected = "\
busway took over 50 copies: 5.00 GB at 50.0 GB/s.

  taken over                       copies     bytes   throughput
  H2D straight from mapped files       50   5.00 GB    50.0 GB/s

  from a mapped file, but not in place   copies     bytes
  read once                                   9   3.00 GB

It pinned 1.00 GB of mapped files in place.

It made 1 pinned allocation: 2.00 GB in 90.0 ms.
";
        assert_eq!(to_text(&summary.document()), expected);
    }

    #[test]
    fn a_run_without_copies_says_why() {
        let first_line =
            |summary: RunSummary| to_text(&summary.document()).lines().next().unwrap().to_owned();
        assert!(first_line(RunSummary::default()).ends_with("never used CUDA."));
        assert!(
            first_line(RunSummary { cuda_processes: Count(1), ..Default::default() })
                .ends_with("no copies.")
        );
        assert!(
            first_line(RunSummary { cuda_error: Some("no GPU".into()), ..Default::default() })
                .ends_with("no GPU.")
        );
    }
}
