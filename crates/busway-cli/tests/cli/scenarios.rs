//! Records the scenarios of `buffers.c`.

use std::{
    fs,
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
};

use busway_data::recording::{self, Record};
use serde_json::Value;
use test_support::on_gpu;

use crate::{
    common::{plain, printed, text},
    record_fixture::RecordFixture,
};

const BUFFERS: &str = include_str!("programs/buffers.c");
const KERNELS: &str = include_str!("../../../busway-cuda/kernels/link.ptx");
pub const SIZE: u64 = 1 << 20;
pub const ROUNDS: usize = 20;

pub fn buffers_fixture() -> RecordFixture {
    let fixture = RecordFixture::of("buffers", BUFFERS, &["-g"]);
    fs::write(fixture.path("buffers.ptx"), KERNELS).unwrap();
    fixture
}

/// A real GPU gives its counters to one process at a time.
pub fn lock_counters(options: &str) -> Option<MutexGuard<'static, ()>> {
    static LOCK: Mutex<()> = Mutex::new(());
    let is_needed = on_gpu() && options.contains("--counters");
    is_needed.then(|| LOCK.lock().unwrap_or_else(PoisonError::into_inner))
}

#[track_caller]
pub fn record_scenario(fixture: &RecordFixture, options: &str, scenarios: &str) -> Value {
    record_scenario_with(fixture, options, scenarios, |command| command).0
}

/// Returns the report and stderr. The program must print the same as it does without busway.
#[track_caller]
pub fn record_scenario_with(
    fixture: &RecordFixture,
    options: &str,
    scenarios: &str,
    set_up: impl Fn(&mut Command) -> &mut Command,
) -> (Value, String) {
    let alone = set_up(plain(fixture.path("buffers")).args(scenarios.split(' '))).output().unwrap();
    let words = format!("{options} --quiet --force --save it.busway ./buffers {scenarios}");
    let _lock = lock_counters(options);
    let output = set_up(&mut fixture.record_lines(&words)).output().unwrap();
    let stderr = text(&output.stderr);
    assert_eq!(printed(output), printed(alone));
    (fixture.report("it.busway"), stderr)
}

pub fn records(fixture: &RecordFixture) -> Vec<Record> {
    let (mut records, file) = (Vec::new(), fs::File::open(fixture.path("it.busway")).unwrap());
    recording::read(file, |_, _, record| records.push(record)).unwrap();
    records
}

pub fn finding<'a>(report: &'a Value, id: &str) -> Option<&'a Value> {
    report["findings"].as_array().unwrap().iter().find(|finding| finding["id"] == id)
}

/// Returns the start of the site for the line with this comment.
pub fn line_marked(mark: &str) -> String {
    let index = BUFFERS.lines().position(|line| line.ends_with(&format!("// {mark}")));
    format!("buffers.c:{} ", index.unwrap() + 1)
}
