//! Nsight Systems' SQLite export. Its tables of the recorder's environment are never read.

use std::{path::Path, process::Command};

use busway_data::trace::{CallKind, Source, Trace, Work};
use rusqlite::{Connection, OpenFlags, Row};

use super::{
    builder::{Builder, Scope},
    cupti,
    error::Error,
};

pub fn export_and_read(report: &Path) -> Result<Trace, Error> {
    let folder = tempfile::tempdir()?;
    let export = folder.path().join("export.sqlite");
    let mut nsys = Command::new("nsys");
    nsys.args(["export", "--type", "sqlite", "--output"])
        .arg(&export)
        .arg(std::path::absolute(report)?);
    match nsys.output() {
        Ok(output) if output.status.success() && export.exists() => read(&export),
        Ok(output) => Err(Error::Export(String::from_utf8_lossy(&output.stderr).trim().to_owned())),
        Err(_) => Err(Error::NoNsys),
    }
}

struct Export(Connection);

impl Export {
    /// Views are refused, since one can compute for ever.
    fn has(&self, table: &str, column: &str) -> rusqlite::Result<bool> {
        let query = "SELECT count(*) FROM sqlite_master, pragma_table_info(?1) AS info WHERE sqlite_master.type = 'table' AND sqlite_master.name = ?1 AND info.name = ?2";
        self.0.query_row(query, [table, column], |row| row.get(0))
    }

    /// Visits a table's rows. Empty tables are absent, and columns vary by version: a missing one is null.
    fn each(
        &self,
        table: &str,
        columns: &[&str],
        mut visit: impl FnMut(&Row<'_>) -> rusqlite::Result<()>,
    ) -> rusqlite::Result<bool> {
        if !self.has(table, columns[0])? {
            return Ok(false);
        }
        let column = |&column: &&str| {
            Ok(if self.has(table, column)? { format!("\"{column}\"") } else { "NULL".to_owned() })
        };
        let columns = columns.iter().map(column).collect::<rusqlite::Result<Vec<_>>>()?.join(", ");
        self.0
            .prepare(&format!("SELECT {columns} FROM {table}"))?
            .query_map([], &mut visit)?
            .try_for_each(|row| row)
            .map(|()| true)
    }
}

fn number(row: &Row<'_>, column: usize) -> Option<i64> {
    row.get(column).ok()
}

fn text(row: &Row<'_>, column: usize) -> Option<String> {
    Some(String::from_utf8_lossy(row.get_ref(column).ok()?.as_bytes().ok()?).into_owned())
}

pub fn read(path: &Path) -> Result<Trace, Error> {
    let export = Export(Connection::open_with_flags(
        std::path::absolute(path)?,
        OpenFlags::SQLITE_OPEN_READ_ONLY,
    )?);
    // Only the strings that events name are fetched: the rest include the environment.
    if !export.has("StringIds", "value")? {
        return Err(Error::WrongKind("an SQLite file that is not an Nsight Systems export"));
    }
    let mut lookup = export.0.prepare("SELECT value FROM StringIds WHERE id = ?1")?;
    let mut strings = foldhash::HashMap::<_, std::rc::Rc<str>>::default();
    let mut string = |id: Option<i64>| {
        let fetch = || {
            lookup.query_row([id], |row| Ok(text(row, 0))).ok().flatten().unwrap_or_default().into()
        };
        strings.entry(id).or_insert_with(fetch).clone()
    };
    let time = |row: &Row<'_>| [0, 1].map(|column| number(row, column).unwrap_or(-1));
    // A global id holds the process above its lowest 24 bits, and the thread in them.
    let thread = |row: &Row<'_>| number(row, 2).map_or((0, 0), |id| (id as u64 >> 24, id as u64));
    let correlation =
        |row: &Row<'_>| number(row, 3).filter(|&id| id != 0).map(|id| (thread(row).0, id as u64));
    let mut builder = Builder::default();
    builder.trace.source = Source::Nsight;

    for (table, details) in [
        ("KERNEL", &["shortName"][..]),
        ("MEMSET", &[]),
        ("MEMCPY", &["copyKind", "srcKind", "dstKind", "bytes"]),
    ] {
        let columns =
            [&["start", "end", "globalPid", "correlationId", "deviceId", "streamId"], details]
                .concat();
        export.each(&format!("CUPTI_ACTIVITY_KIND_{table}"), &columns, |row| {
            let (name, work) = match table {
                "KERNEL" => (string(number(row, 6)), Work::Kernel),
                "MEMSET" => ("Memset".into(), Work::Memset),
                _ => {
                    // Nsight's codes for the kinds of memory are one below CUPTI's.
                    let memory = [7, 8]
                        .map(|column| number(row, column).map_or(0, |kind| kind.saturating_add(1)));
                    let bytes = number(row, 9).and_then(|bytes| bytes.try_into().ok());
                    let copy = cupti::copy(number(row, 6).unwrap_or(0), memory, bytes);
                    (cupti::name_of(copy).into(), Work::Copy(copy))
                }
            };
            let stream = (thread(row).0, number(row, 5).unwrap_or(-1) as u64);
            builder.activity(
                time(row),
                number(row, 4).unwrap_or(0) as u32,
                stream,
                &name,
                work,
                correlation(row),
            );
            Ok(())
        })?;
    }
    export.each(
        "CUPTI_ACTIVITY_KIND_RUNTIME",
        &["start", "end", "globalTid", "correlationId", "nameId"],
        |row| {
            CallKind::of(&string(number(row, 4)))
                .into_iter()
                .for_each(|kind| builder.call(time(row), thread(row), kind, correlation(row)));
            Ok(())
        },
    )?;
    export.each("NVTX_EVENTS", &["start", "end", "globalTid", "text", "textId"], |row| {
        // A mark has no end.
        if number(row, 1).is_some() {
            let name = text(row, 3).unwrap_or_else(|| string(number(row, 4)).to_string());
            builder.scope(time(row), thread(row), cupti::range_name(&name), Scope::Range);
        }
        Ok(())
    })?;
    export.each("TARGET_INFO_GPU", &["id", "name"], |row| {
        builder.trace.gpu_names.extend(number(row, 0).map(|id| id as u32).zip(text(row, 1)));
        Ok(())
    })?;
    Ok(builder.finish())
}
