//! A program for each rule of `busway run`. Each runs with and without busway, and must succeed and
//! print the same both times. Its summary must then show that the rule was really exercised.
//!
//! This file is also those programs: `conformance --program NAME` runs one.

// These programs are unsafe from end to end, as CUDA programs are.
#![allow(unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]

#[path = "../common/mod.rs"]
mod common;
mod entry_points;
mod gpu;
mod host_copies;
mod ordering;
mod pass_through;
mod quiet;
mod soak;
mod survival;

use std::env;

use busway_data::run_summary::RunSummary;
use libtest_mimic::{Arguments, Trial};

/// A program that hangs is killed after this long.
const TIME_LIMIT_SECONDS: u32 = 60;

pub struct Rule {
    name: &'static str,
    program: unsafe fn(),
    /// Counts that the summary must have, by `uploads`, `downloads`, `host_copies`, `host_fills`,
    /// `processes` or the id of a bypass.
    counts: &'static [(&'static str, std::ops::RangeInclusive<u64>)],
    variables: &'static [(&'static str, &'static str)],
    needs_test_driver: bool,
    verifies: bool,
    /// The exit status of `busway run`.
    status: i32,
}

impl Rule {
    const fn with(self, variables: &'static [(&'static str, &'static str)]) -> Self {
        Self { variables, ..self }
    }

    const fn on_test_driver(self) -> Self {
        Self { needs_test_driver: true, ..self }
    }

    const fn verified(self) -> Self {
        Self { verifies: true, ..self }
    }

    const fn exiting_with(self, status: i32) -> Self {
        Self { status, ..self }
    }

    fn check(&self) {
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
        "host_copies" => taken.host_copies.count.0,
        "host_fills" => taken.host_fills.count.0,
        "processes" => summary.cuda_processes.0,
        id => {
            assert!(
                busway::Bypass::ALL.iter().any(|reason| reason.id() == id),
                "no count is called {id}"
            );
            summary.left_alone.iter().find(|left| left.id == id).map_or(0, |left| left.count.0)
        }
    }
}

/// `rule!(program, "uploads" = 2, "small" >= 1)`.
#[macro_export]
macro_rules! rule {
    (@range = $count:literal) => { $count..=$count };
    (@range >= $count:literal) => { $count..=u64::MAX };
    ($program:ident $(, $what:literal $relation:tt $count:literal)*) => {
        $crate::Rule {
            name: stringify!($program),
            program: $program,
            counts: &[$(($what, rule!(@range $relation $count))),*],
            variables: &[],
            needs_test_driver: false,
            verifies: false,
            status: 0,
        }
    };
}

fn main() {
    let rules = [
        entry_points::RULES,
        ordering::RULES,
        pass_through::RULES,
        host_copies::RULES,
        quiet::RULES,
        survival::RULES,
        soak::RULES,
    ];
    let mut rules = rules.into_iter().flatten();
    if let [_, flag, name] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--program"
    {
        unsafe {
            libc::alarm(TIME_LIMIT_SECONDS);
            return (rules.find(|rule| rule.name == name).expect("no such program").program)();
        }
    }
    let trial = |rule: &'static Rule| {
        Trial::test(rule.name, || {
            rule.check();
            Ok(())
        })
        .with_ignored_flag(rule.needs_test_driver && test_support::on_gpu())
    };
    libtest_mimic::run(&Arguments::from_args(), rules.map(trial).collect()).exit();
}
