//! A test harness in which a test can skip itself.
//!
//! Rust's own decides at compile time what is ignored, but only the machine that runs the tests
//! knows whether it has a GPU or Ollama. A suite sets `harness = false`, imports `test_macros` with
//! `#[macro_use]`, and calls [`run`] from its `main`.

use std::{
    env, panic,
    process::{Command, Stdio},
    thread,
};

pub use inventory::submit;
use libtest_mimic::{Arguments, Completion, Trial};

use crate::driver::on_gpu;

pub struct Test {
    /// The function's path, which starts with its crate.
    pub path: &'static str,
    pub run: fn(),
}

inventory::collect!(Test);

/// The payload with which a skipped test unwinds.
struct Skipped(String);

pub fn run() -> ! {
    let trial = |test: &'static Test| {
        let name = test.path.split_once("::").unwrap().1;
        // A new thread, so that no CUDA context or CPU affinity passes from one test to the next.
        let thread = thread::Builder::new().name(name.to_owned());
        Trial::ignorable_test(name, || match thread.spawn(test.run)?.join() {
            Ok(()) => Ok(Completion::Completed),
            Err(payload) => match payload.downcast::<Skipped>() {
                Ok(skipped) => Ok(Completion::ignored_with(skipped.0)),
                Err(payload) => panic::resume_unwind(payload),
            },
        })
    };
    let mut trials: Vec<_> = inventory::iter::<Test>().map(trial).collect();
    assert!(!trials.is_empty(), "the suite does not import `test_macros`");
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

/// Ends the test, and reports it as ignored, unless the condition holds.
pub fn skip_unless(condition: bool, reason: &str) {
    if !condition {
        panic::resume_unwind(Box::new(Skipped(reason.to_owned())));
    }
}

pub fn needs_gpu() {
    skip_unless(on_gpu(), "needs a GPU");
}

pub fn needs_test_driver() {
    skip_unless(!on_gpu(), "needs the test driver's controls");
}

/// Skips the test unless the command succeeds. CI has every tool, so there the test fails instead.
pub fn needs_tool(tool: &str, arguments: &[&str]) {
    let output = Command::new(tool).args(arguments).stdin(Stdio::null()).output();
    let (works, reason) = (
        output.is_ok_and(|output| output.status.success()),
        format!("needs `{tool} {}`", arguments.join(" ")),
    );
    assert!(works || env::var_os("CI").is_none(), "CI {reason}");
    skip_unless(works, &reason);
}
