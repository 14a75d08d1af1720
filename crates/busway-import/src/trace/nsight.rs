//! Nsight Systems' SQLite export. Its tables of the recorder's environment are never read.

use std::{path::Path, process::Command};

use busway_data::{
    stacks::FrameKind,
    trace::{Source, Trace, Work},
};
use foldhash::HashMap;

use super::{
    builder::Builder,
    cpp_names::is_collective,
    cupti,
    database::{Database, Row},
    error::Error,
};

/// Nsight's codes for a warning and for an error.
const SEVERITIES: [u64; 2] = [2, 3];
const MAX_DIAGNOSTICS: usize = 8;

pub fn export_and_read(report: &Path) -> Result<Trace, Error> {
    let folder = tempfile::tempdir()?;
    let export = folder.path().join("export.sqlite");
    let mut nsys = Command::new("nsys");
    nsys.args(["export", "--type", "sqlite", "--output"])
        .arg(&export)
        .arg(std::path::absolute(report)?);
    match nsys.output() {
        Ok(output) if output.status.success() && export.exists() => read(&Database::open(&export)?),
        Ok(output) => Err(Error::Export(String::from_utf8_lossy(&output.stderr).trim().to_owned())),
        Err(_) => Err(Error::NoNsys),
    }
}

pub fn is_export(database: &Database) -> rusqlite::Result<bool> {
    database.has("StringIds", "value")
}

pub fn read(export: &Database) -> Result<Trace, Error> {
    let mut strings = export.strings("StringIds", ["id", "value"])?;
    // A global id holds the process above its lowest 24 bits, and the thread in them.
    let thread = |row: &Row<'_>| (row.id(2) >> 24, row.id(2));
    let correlation = |row: &Row<'_>| (row.id(3) != 0).then(|| (thread(row).0, row.id(3)));
    let (mut builder, mut collectives) = (Builder::default(), HashMap::default());
    builder.trace.source = Source::Nsight;

    for (table, details) in [
        ("KERNEL", &["shortName", "demangledName"][..]),
        ("GRAPH_TRACE", &[]),
        ("MEMSET", &[]),
        ("MEMCPY", &["copyKind", "srcKind", "dstKind", "bytes"]),
    ] {
        let columns =
            [&["start", "end", "globalPid", "correlationId", "deviceId", "streamId"], details]
                .concat();
        export.each(&format!("CUPTI_ACTIVITY_KIND_{table}"), &columns, |row| {
            let (name, work) = match table {
                "KERNEL" => {
                    // The short name lacks the namespace, which is all that marks DeepEP's kernels.
                    let communicates = *collectives
                        .entry(row.number(7))
                        .or_insert_with_key(|&name| is_collective(&strings.get(name)));
                    (
                        strings.get(row.number(6)),
                        if communicates { Work::Collective } else { Work::Kernel },
                    )
                }
                // By default, a graph's replay is one row, and its kernels have none.
                "GRAPH_TRACE" => {
                    builder.trace.has_graphs = true;
                    ("CUDA graph".into(), Work::Kernel)
                }
                "MEMSET" => ("Memset".into(), Work::Memset),
                _ => {
                    // Nsight's codes for the kinds of memory are one below CUPTI's.
                    let memory = [7, 8]
                        .map(|column| row.number(column).map_or(0, |kind| kind.saturating_add(1)));
                    let copy = cupti::copy(row.number(6).unwrap_or(0), memory, row.size(9));
                    (cupti::name_of(copy).into(), Work::Copy(copy))
                }
            };
            let stream = (thread(&row).0, row.number(5).unwrap_or(-1) as u64);
            builder.activity(row.time(), row.id(4) as u32, stream, &name, work, correlation(&row));
        })?;
    }
    let columns = ["start", "end", "globalTid", "correlationId", "nameId"];
    export.each("CUPTI_ACTIVITY_KIND_RUNTIME", &columns, |row| {
        builder.call(row.time(), thread(&row), &strings.get(row.number(4)), correlation(&row));
    })?;
    export.each("NVTX_EVENTS", &["start", "end", "globalTid", "text", "textId"], |row| {
        // A mark has no end.
        if row.number(1).is_some() {
            let name = row.text(3).unwrap_or_else(|| strings.get(row.number(4)).to_string());
            builder.scope(row.time(), thread(&row), cupti::range_name(&name), FrameKind::Range);
        }
    })?;
    export.each("TARGET_INFO_GPU", &["id", "name"], |row| {
        builder.trace.gpu_names.extend(row.number(0).map(|id| id as u32).zip(row.text(1)));
    })?;
    if builder.activities.is_empty() {
        let found = &mut builder.trace.diagnostics;
        export.each("DIAGNOSTIC_EVENT", &["severity", "text"], |row| {
            let is_wanted = SEVERITIES.contains(&row.id(0)) && found.len() < MAX_DIAGNOSTICS;
            found.extend(row.text(1).filter(|text| is_wanted && !found.contains(text)));
        })?;
    }
    Ok(builder.finish())
}
