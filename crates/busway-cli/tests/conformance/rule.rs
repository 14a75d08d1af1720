//! One rule: its program, and what the summary of `busway run` must show for it.

use std::env;

use busway::{Bypass, in_place::NotInPlace};
use busway_data::run_summary::RunSummary;

use crate::common;

/// A program that hangs is killed after this long.
pub const TIME_LIMIT_SECONDS: u32 = 60;

pub struct Rule {
    pub name: &'static str,
    pub program: unsafe fn(),
    /// Counts that the summary must have, by the names in [`count`].
    pub counts: &'static [(&'static str, std::ops::RangeInclusive<u64>)],
    pub variables: &'static [(&'static str, &'static str)],
    /// Whether it can run here.
    pub can_run: fn() -> bool,
    pub verifies: bool,
    /// The exit status of `busway run`.
    pub status: i32,
}

impl Rule {
    pub const fn with(self, variables: &'static [(&'static str, &'static str)]) -> Self {
        Self { variables, ..self }
    }

    pub const fn on_test_driver(self) -> Self {
        self.only_if(|| !test_support::on_gpu())
    }

    pub const fn only_if(self, can_run: fn() -> bool) -> Self {
        Self { can_run, ..self }
    }

    pub const fn verified(self) -> Self {
        Self { verifies: true, ..self }
    }

    pub const fn exiting_with(self, status: i32) -> Self {
        Self { status, ..self }
    }

    pub fn check(&self) {
        let this = env::current_exe().unwrap();
        let arguments = ["--program", self.name];
        let variables = || self.variables.iter().copied();
        let without = common::printed(
            common::plain(&this).args(arguments).envs(variables()).output().unwrap(),
        );
        let (output, summary) = common::run_with_summary(|run| {
            run.args(self.verifies.then_some("--verify"))
                .arg("--")
                .arg(&this)
                .args(arguments)
                .envs(variables())
        });
        assert_eq!(
            output.status.code(),
            Some(self.status),
            "{}{summary:#?}",
            common::text(&output.stderr)
        );
        assert_eq!(common::text(&output.stdout), without, "with busway (left) and without (right)");
        for (what, expected) in self.counts {
            assert!(
                expected.contains(&count(&summary, what)),
                "expected {expected:?} {what} in {summary:#?}"
            );
        }
        assert_eq!(summary.unknown_entry_points.0, 0);
        assert_eq!(summary.verification.is_some_and(|check| check.equal.0 > 0), self.verifies);
    }
}

fn count(summary: &RunSummary, what: &str) -> u64 {
    let taken = &summary.taken_over;
    match what {
        "uploads" => taken.uploads.count.0,
        "downloads" => taken.downloads.count.0,
        "file_uploads" => taken.file_uploads.count.0,
        "copies_in_runs" => taken.copies_in_runs.count.0,
        "strided_copies" => taken.strided_copies.count.0,
        "pinned_allocations" => summary.pinned_allocations.count.0,
        "pinned_mib" => summary.mapped_files.pinned_bytes.0 >> 20,
        "host_copies" => taken.host_copies.count.0,
        "host_fills" => taken.host_fills.count.0,
        "processes" => summary.cuda_processes.0,
        id => {
            assert!(
                Bypass::ALL.iter().any(|reason| reason.id() == id)
                    || NotInPlace::ALL.iter().any(|reason| reason.id() == id),
                "no count is called {id}"
            );
            let mut reasons = summary.left_alone.iter().chain(&summary.mapped_files.not_in_place);
            reasons.find(|left| left.id == id).map_or(0, |left| left.count.0)
        }
    }
}

/// `rule!(program, "uploads" = 2, "small" >= 1)`.
macro_rules! rule {
    (@range = $count:literal) => { $count..=$count };
    (@range >= $count:literal) => { $count..=u64::MAX };
    ($program:ident $(, $what:literal $relation:tt $count:literal)*) => {
        $crate::rule::Rule {
            name: stringify!($program),
            program: $program,
            counts: &[$(($what, rule!(@range $relation $count))),*],
            variables: &[],
            can_run: || true,
            verifies: false,
            status: 0,
        }
    };
}
pub(crate) use rule;
