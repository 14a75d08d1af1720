//! rocprofv3's SQLite file. Its table of processes holds their environment, and is never read.

use busway_data::{
    stacks::FrameKind,
    trace::{Copy, Direction, HostMemory, Source, Trace, Work},
};
use foldhash::HashMap;
use serde_json::Value;

use super::{builder::Builder, cupti, database::Database, error::Error};

/// Each process has a set of tables, whose names end in its own id. A merged file has several.
pub fn processes(database: &Database) -> rusqlite::Result<Vec<String>> {
    database.suffixes("rocpd_kernel_dispatch")
}

pub fn read(database: &Database, process: &str) -> Result<Trace, Error> {
    let table = |name: &str| format!("rocpd_{name}{process}");
    let mut strings = database.strings(&table("string"), ["id", "string"])?;
    let mut kernels = database.strings(&table("info_kernel_symbol"), ["id", "display_name"])?;
    let mut builder = Builder::default();
    builder.trace.source = Source::Rocprof;

    // Agents are numbered across CPUs and GPUs.
    let mut gpus = HashMap::default();
    database.each(&table("info_agent"), &["id", "type", "type_index", "product_name"], |row| {
        if row.bytes(1) == Some(b"GPU") {
            gpus.insert(row.id(0), row.id(2) as u32);
            builder.trace.gpu_names.extend(row.text(3).map(|name| (row.id(2) as u32, name)));
        }
    })?;
    let gpu = |agent: u64| gpus.get(&agent).copied();
    // An event's stack id is what a call shares with its work.
    let (mut events, mut ranges) = (HashMap::default(), HashMap::default());
    database.each(&table("event"), &["id", "stack_id", "category_id", "extdata"], |row| {
        events.insert(row.id(0), row.id(1));
        if strings.get(row.number(2)).starts_with("MARKER_CORE") {
            let details = row.bytes(3).and_then(|json| serde_json::from_slice::<Value>(json).ok());
            let message = details.and_then(|details| Some(details["message"].as_str()?.to_owned()));
            ranges.insert(row.id(0), message);
        }
    })?;
    let correlation = |event: u64| events.get(&event).filter(|&&id| id != 0).map(|&id| (0, id));

    let columns = ["start", "end", "event_id", "stream_id", "agent_id", "kernel_id"];
    database.each(&table("kernel_dispatch"), &columns, |row| {
        let (device, name) =
            (gpu(row.id(4)).unwrap_or(row.id(4) as u32), kernels.get(row.number(5)));
        builder.activity(
            row.time(),
            device,
            (0, row.id(3)),
            &name,
            Work::Kernel,
            correlation(row.id(2)),
        );
    })?;
    let columns = ["start", "end", "event_id", "stream_id", "src_agent_id", "dst_agent_id", "size"];
    database.each(&table("memory_copy"), &columns, |row| {
        let [from, to] = [4, 5].map(|column| gpu(row.id(column)));
        let (direction, host) = match (from, to) {
            (None, Some(_)) => (Direction::HostToDevice, HostMemory::Unknown),
            (Some(_), None) => (Direction::DeviceToHost, HostMemory::Unknown),
            (None, None) => (Direction::OnHost, HostMemory::Unknown),
            _ if from == to => (Direction::OnDevice, HostMemory::None),
            _ => (Direction::Peer, HostMemory::None),
        };
        let copy = Copy { direction, host, bytes: row.size(6), hash: None, file: None };
        let (device, name) = (from.or(to).unwrap_or(0), cupti::name_of(copy));
        builder.activity(
            row.time(),
            device,
            (0, row.id(3)),
            &name,
            Work::Copy(copy),
            correlation(row.id(2)),
        );
    })?;
    database.each(&table("region"), &["start", "end", "event_id", "tid", "name_id"], |row| {
        let (name, thread) = (strings.get(row.number(4)), (0, row.id(3)));
        if let Some(message) = ranges.get(&row.id(2)) {
            let name = cupti::range_name(message.as_deref().unwrap_or(&name));
            builder.scope(row.time(), thread, name, FrameKind::Range);
        } else if name.starts_with("hip") {
            builder.call(row.time(), thread, &name, correlation(row.id(2)));
        }
    })?;
    Ok(builder.finish())
}
