//! Starts `busway` and other programs over the right driver, away from the user's cache.

use std::{
    env,
    ffi::OsStr,
    fs,
    process::{Command, Output},
};

use busway_data::run_summary::RunSummary;

/// `program`, with the test driver as its `libcuda.so.1` unless the tests are on a GPU.
pub fn plain(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env("XDG_CACHE_HOME", test_support::test_dir().join("test-cache"))
        .env_remove("LD_PRELOAD");
    if !test_support::on_gpu() {
        command.env("LD_LIBRARY_PATH", test_support::driver_dir());
    }
    command
}

pub fn busway() -> Command {
    // The GPU bundle has the command beside its tests.
    let bundled = test_support::test_dir().join("busway");
    plain(if bundled.is_file() {
        bundled.as_os_str()
    } else {
        env!("CARGO_BIN_EXE_busway").as_ref()
    })
}

/// Runs `busway run` with the arguments that `add` gives, and reads its summary.
pub fn run_with_summary(add: impl FnOnce(&mut Command) -> &mut Command) -> (Output, RunSummary) {
    let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
    let output = add(busway().args(["run", "-o"]).arg(file.path())).output().unwrap();
    let summary = serde_json::from_slice(&fs::read(file.path()).unwrap());
    let summary =
        summary.unwrap_or_else(|error| panic!("no summary ({error}): {}", text(&output.stderr)));
    (output, summary)
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Runs `busway` with these words as its arguments.
#[allow(dead_code, reason = "the conformance programs only use `run`")]
pub fn busway_with(words: &str) -> Command {
    let mut command = busway();
    command.args(words.split(' '));
    command
}

#[allow(dead_code, reason = "as above")]
#[track_caller]
pub fn json(command: &mut Command) -> serde_json::Value {
    serde_json::from_str(&printed(command.args(["--format", "json"]).output().unwrap())).unwrap()
}

/// What a program printed, given that it succeeded.
#[track_caller]
pub fn printed(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}\n{}{}",
        output.status,
        text(&output.stdout),
        text(&output.stderr)
    );
    text(&output.stdout)
}
