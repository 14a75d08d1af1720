//! GPU traces, recognised by their content.

mod builder;
mod chrome;
mod cpp_names;
mod cupti;
mod database;
mod error;
mod nesting;
mod nsight;
mod nvprof;
mod parallel;
mod pytorch;
pub mod recording;
mod rocpd;
mod splitter;

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
};

use busway_data::{recording::MAGIC, trace::Trace};
use flate2::bufread::MultiGzDecoder;

use crate::head::{GZIP, Head};
use database::Database;
pub use error::{Error, MAX_DEPTH, MAX_VALUE, OtherProfiler};

/// Only the start of the magic number is matched, because a text-mode transfer changes the rest.
const RECORDING: &[u8] = MAGIC.split_at(7).0;
const SQLITE: &[u8] = b"SQLite format 3\0";
const NSYS_REPORT: &[u8] = b"NVIDIA Tegra Profiler Report";

/// Reads a file from Nsight Systems, nvprof or rocprofv3, or what [`read_stream`] does.
pub fn read(path: &Path) -> Result<Vec<Trace>, Error> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
    match file.fill_buf()? {
        start if start.starts_with(SQLITE) => read_database(&Database::open(path)?),
        start if start.starts_with(NSYS_REPORT) => Ok(vec![nsight::export_and_read(path)?]),
        _ => read_stream(file),
    }
}

fn read_database(database: &Database) -> Result<Vec<Trace>, Error> {
    if nsight::is_export(database)? {
        return Ok(vec![nsight::read(database)?]);
    }
    if nvprof::is_profile(database)? {
        return Ok(vec![nvprof::read(database)?]);
    }
    match &rocpd::processes(database)?[..] {
        [] => Err(Error::WrongKind("an SQLite file from another program")),
        processes => processes.iter().map(|process| rocpd::read(database, process)).collect(),
    }
}

/// Reads a recording, or a Kineto or XLA trace, plain or gzipped, in memory proportional to the
/// events that it keeps. There is at least one trace: a recording has one for each process that used a GPU.
pub fn read_stream(mut input: impl BufRead + Send) -> Result<Vec<Trace>, Error> {
    if input.fill_buf()?.starts_with(GZIP) {
        read_plain(BufReader::new(MultiGzDecoder::new(input)))
    } else {
        read_plain(input)
    }
}

fn read_plain(mut input: impl BufRead + Send) -> Result<Vec<Trace>, Error> {
    if input.fill_buf()?.starts_with(RECORDING) {
        recording::read(input)
    } else {
        Ok(vec![chrome::read(input)?])
    }
}

pub fn is_recording(head: &Head) -> bool {
    head.bytes.starts_with(RECORDING)
}

/// Whether a file starts like a trace or a recording, and not like a machine or a dump.
pub fn is_trace(head: &Head) -> bool {
    let text = head.text();
    let keys = ["\"traceEvents\"", "\"ph\"", "\"deviceProperties\""];
    [SQLITE, NSYS_REPORT, RECORDING].iter().any(|magic| head.bytes.starts_with(magic))
        || (text.trim_start().starts_with(['{', '[']) && keys.iter().any(|key| text.contains(key)))
}

/// The trace, and the files that belong with it: a report's export, and a database's journals.
pub fn files_of(path: &Path) -> Vec<PathBuf> {
    let is_report = path.extension().is_some_and(|kind| kind == "nsys-rep" || kind == "qdrep");
    let with_suffix = |suffix| {
        let mut name = path.as_os_str().to_owned();
        name.push(suffix);
        PathBuf::from(name)
    };
    let export = is_report.then(|| path.with_extension("sqlite"));
    ["", "-wal", "-journal"].map(with_suffix).into_iter().chain(export).collect()
}
