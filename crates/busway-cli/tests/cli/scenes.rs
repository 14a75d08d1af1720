//! Records the scenes of `buffers.c`.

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
    record::Studio,
};

const BUFFERS: &str = include_str!("programs/buffers.c");
const KERNELS: &str = include_str!("../../../busway-cuda/kernels/link.ptx");
pub const SIZE: u64 = 1 << 20;
pub const ROUNDS: usize = 20;

pub fn stage() -> Studio {
    let studio = Studio::of("buffers", BUFFERS, &["-g"]);
    fs::write(studio.path("buffers.ptx"), KERNELS).unwrap();
    studio
}

/// A real GPU gives its counters to one process at a time.
pub fn turn_at_counters(options: &str) -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    let is_needed = on_gpu() && options.contains("--counters");
    is_needed.then(|| TURN.lock().unwrap_or_else(PoisonError::into_inner))
}

#[track_caller]
pub fn scene(studio: &Studio, options: &str, scenes: &str) -> Value {
    scene_with(studio, options, scenes, |command| command).0
}

/// Gives the report and stderr. The program must print what it does alone.
#[track_caller]
pub fn scene_with(
    studio: &Studio,
    options: &str,
    scenes: &str,
    set_up: impl Fn(&mut Command) -> &mut Command,
) -> (Value, String) {
    let alone = set_up(plain(studio.path("buffers")).args(scenes.split(' '))).output().unwrap();
    let words = format!("{options} --quiet --force --save it.busway ./buffers {scenes}");
    let _turn = turn_at_counters(options);
    let output = set_up(&mut studio.record_lines(&words)).output().unwrap();
    let stderr = text(&output.stderr);
    assert_eq!(printed(output), printed(alone));
    (studio.report("it.busway"), stderr)
}

pub fn records(studio: &Studio) -> Vec<Record> {
    let (mut records, file) = (Vec::new(), fs::File::open(studio.path("it.busway")).unwrap());
    recording::read(file, |_, _, record| records.push(record)).unwrap();
    records
}

pub fn finding<'a>(report: &'a Value, id: &str) -> Option<&'a Value> {
    report["findings"].as_array().unwrap().iter().find(|finding| finding["id"] == id)
}

/// As a site starts, for the line with this comment.
pub fn line_marked(mark: &str) -> String {
    let index = BUFFERS.lines().position(|line| line.ends_with(&format!("// {mark}")));
    format!("buffers.c:{} ", index.unwrap() + 1)
}
