//! nvprof's SQLite file, whose tables are CUPTI's own records.

use busway_data::{
    stacks::FrameKind,
    trace::{Direction, Source, Trace, Work},
};
use foldhash::HashMap;

use super::{
    builder::Builder,
    cpp_names::demangled,
    cupti,
    database::{Database, Row},
    error::Error,
};

/// The counters of unified memory that count moved bytes, and not faults.
const MIGRATIONS: [u64; 3] = [1, 2, 8];
/// A marker's flags for the two ends of a range.
const RANGE_START: u64 = 2;
const RANGE_END: u64 = 4;

pub fn is_profile(database: &Database) -> rusqlite::Result<bool> {
    database.has("StringTable", "value")
}

pub fn read(profile: &Database) -> Result<Trace, Error> {
    let mut builder = Builder::default();
    builder.trace.source = Source::Nvprof;
    work(profile, &mut builder)?;
    calls(profile, &mut builder)?;
    ranges(profile, &mut builder)?;
    Ok(builder.finish())
}

fn correlation(row: &Row<'_>) -> Option<(u64, u64)> {
    (row.id(2) != 0).then(|| (0, row.id(2)))
}

fn work(profile: &Database, builder: &mut Builder) -> Result<(), Error> {
    let mut strings = profile.strings("StringTable", ["_id_", "value"])?;
    let mut kernels = HashMap::default();
    let copy = &["copyKind", "srcKind", "dstKind", "bytes"][..];
    for (table, details) in [
        ("CONCURRENT_KERNEL", &["name"][..]),
        ("KERNEL", &["name"]),
        ("MEMSET", &[]),
        ("MEMCPY", copy),
        ("MEMCPY2", copy),
    ] {
        let columns =
            [&["start", "end", "correlationId", "deviceId", "streamId"], details].concat();
        profile.each(&format!("CUPTI_ACTIVITY_KIND_{table}"), &columns, |row| {
            let (name, work) = match table {
                "MEMSET" => (builder.name("Memset"), Work::Memset),
                "MEMCPY" | "MEMCPY2" => {
                    let [kind, from, to] = [5, 6, 7].map(|column| row.id(column) as i64);
                    let copy = cupti::copy(kind, [from, to], row.size(8));
                    (builder.name(&cupti::name_of(copy)), Work::Copy(copy))
                }
                _ => {
                    let name = |&id: &_| builder.name(&demangled(&strings.get(id)));
                    (*kernels.entry(row.number(5)).or_insert_with_key(name), Work::Kernel)
                }
            };
            let (device, stream) = (row.id(3) as u32, (0, row.id(4)));
            builder.named_activity(row.time(), device, stream, name, work, correlation(&row));
        })?;
    }
    let columns = ["start", "end", "counterKind", "value", "srcId", "dstId"];
    profile.each("CUPTI_ACTIVITY_KIND_UNIFIED_MEMORY_COUNTER", &columns, |row| {
        if MIGRATIONS.contains(&row.id(2)) {
            let copy = cupti::migration(row.id(2), row.size(3));
            let device = row.id(if copy.direction == Direction::MigrationToHost { 4 } else { 5 });
            let name = cupti::name_of(copy);
            builder.activity(row.time(), device as u32, (1, 0), &name, Work::Copy(copy), None);
        }
    })?;
    Ok(profile.each("CUPTI_ACTIVITY_KIND_DEVICE", &["id", "name"], |row| {
        builder.trace.gpu_names.insert(row.id(0) as u32, strings.get(row.number(1)).to_string());
    })?)
}

/// A thread's id is cut to 32 bits in the calls, and is signed in some versions.
fn thread(id: u64) -> (u64, u64) {
    (0, id & u64::from(u32::MAX))
}

fn calls(profile: &Database, builder: &mut Builder) -> Result<(), Error> {
    for (table, family) in
        [("RUNTIME", runtime_family as fn(u64) -> &'static str), ("DRIVER", driver_family)]
    {
        let columns = ["start", "end", "correlationId", "threadId", "cbid"];
        profile.each(&format!("CUPTI_ACTIVITY_KIND_{table}"), &columns, |row| {
            builder.call(row.time(), thread(row.id(3)), family(row.id(4)), correlation(&row));
        })?;
    }
    Ok(())
}

/// A function that stands for the one with this id in `cupti_runtime_cbid.h`.
fn runtime_family(id: u64) -> &'static str {
    match id {
        13 | 211 | 213 | 214 | 269 | 270 | 272 => "cudaLaunchKernel",
        49..=52 | 142 | 143 | 233..=236 | 243 | 244 => "cudaMemset",
        311 | 312 => "cudaGraphLaunch",
        31..=40 | 144 | 160 | 162 | 215..=224 | 245 | 249 => "cudaMemcpy",
        41..=48 | 145 | 161 | 163 | 225..=232 | 246 | 250 => "cudaMemcpyAsync",
        126 | 131 | 137 | 165 | 239 => "cudaDeviceSynchronize",
        25 | 27 => "cudaHostAlloc",
        26 | 152 | 153 => "cudaHostRegister",
        20..=24 | 140 | 141 | 192 | 194 | 206 => "cudaMalloc",
        _ => "",
    }
}

/// The same for `cupti_driver_cbid.h`, without the versions from before CUDA 3.2.
fn driver_family(id: u64) -> &'static str {
    match id {
        307 | 442 | 477 | 478 | 480 => "cuLaunchKernel",
        216..=226 | 249..=254 | 411..=416 | 428..=433 => "cuMemsetD8",
        514 | 515 => "cuGraphLaunch",
        276 | 278 | 280 | 282 | 284..=288 | 290 | 292 | 305 | 318 | 320 | 397..=410 => "cuMemcpy",
        277 | 279 | 281 | 283 | 289 | 291 | 293 | 306 | 319 | 321 | 418..=427 => "cuMemcpyAsync",
        17 | 121 | 126 | 440 => "cuCtxSynchronize",
        39 | 271 | 294 => "cuMemHostAlloc",
        38 | 301 | 302 | 379 => "cuMemHostRegister",
        243..=245 | 371 => "cuMemAlloc",
        _ => "",
    }
}

/// An NVTX range is two markers with one id, in either order. Only the first has the name.
fn ranges(profile: &Database, builder: &mut Builder) -> Result<(), Error> {
    let (mut starts, mut ends) = (Vec::new(), HashMap::default());
    let columns = ["timestamp", "flags", "id", "name", "objectId"];
    profile.each("CUPTI_ACTIVITY_KIND_MARKER", &columns, |row| {
        if row.id(1) & RANGE_START != 0 {
            // The object is a process's id and then a thread's.
            let id = row.bytes(4).and_then(|object| object.get(4..8)?.try_into().ok());
            starts.push((
                row.id(2),
                row.time()[0],
                row.number(3),
                id.map_or(0, u32::from_le_bytes),
            ));
        } else if row.id(1) & RANGE_END != 0 {
            ends.insert(row.id(2), row.time()[0]);
        }
    })?;
    let mut strings = profile.strings("StringTable", ["_id_", "value"])?;
    for (id, start, name, owner) in starts {
        if let Some(&end) = ends.get(&id) {
            let name = strings.get(name);
            builder.scope(
                [start, end],
                thread(owner.into()),
                cupti::range_name(&name),
                FrameKind::Range,
            );
        }
    }
    Ok(())
}
