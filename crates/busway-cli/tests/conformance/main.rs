//! A program for each rule of `busway run`. Each runs with and without busway, and must succeed and
//! print the same both times. Its summary must then show that the rule was really exercised.
//!
//! This file is also those programs: `conformance --program NAME` runs one.

// These programs are unsafe from end to end, as CUDA programs are.
#![allow(unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]

#[path = "../common/mod.rs"]
mod common;
mod entry_points;
mod file_changes;
mod file_environments;
mod file_limits;
mod file_uploads;
mod files;
mod gpu;
mod host_copies;
mod ordering;
mod pass_through;
mod pinned_allocations;
mod quiet;
mod rule;
mod runs;
mod soak;
mod strided;
mod survival;

use std::env;

use libtest_mimic::{Arguments, Trial};

use rule::{Rule, TIME_LIMIT_SECONDS};

fn main() {
    let rules = [
        entry_points::RULES,
        ordering::RULES,
        pass_through::RULES,
        host_copies::RULES,
        file_uploads::RULES,
        file_changes::RULES,
        file_environments::RULES,
        file_limits::RULES,
        pinned_allocations::RULES,
        runs::RULES,
        strided::RULES,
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
        .with_ignored_flag(!(rule.can_run)())
    };
    libtest_mimic::run(&Arguments::from_args(), rules.map(trial).collect()).exit();
}
