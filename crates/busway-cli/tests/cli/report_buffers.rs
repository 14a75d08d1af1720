//! The findings from hashes and counters, on made-up recordings whose answers are known.

use std::{fs, num::NonZeroU64, process::Command};

use busway_data::{
    MemoryBus, Transfers,
    counters::{
        Allocated,
        Counter::{self, *},
        SECTOR,
    },
    machine::{Gpu, Machine},
    recording::{Call, Chunk, Counted, GpuWork, Hashed, Record, header},
};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{
    common::{busway_with, json, printed},
    scenarios::finding,
};

const MS: u64 = 1_000_000;
const MB: u64 = 1_000_000;
const NAMES: [&str; 4] = ["cuMemcpy", "<img src=x>", "other", "here.py:1"];
const H2D: u8 = 1;
const D2H: u8 = 2;

/// One thread, on GPUs with a link of 50 GB/s and memory of 1,000 GB/s.
struct Program {
    chunk: Chunk,
    now: u64,
    correlation: u32,
}

impl Program {
    fn new() -> Self {
        let memory_bus = Some(MemoryBus { transfers: Transfers(8000.0), bits: 1000 });
        let machine =
            Machine { gpus: vec![Gpu { memory_bus, ..Gpu::default() }], ..Machine::default() };
        let names = (0..).zip(NAMES).map(|(id, text)| Record::Name { id, text: text.into() });
        let others = [
            Record::Machine(serde_json::to_string(&machine.saved()).unwrap()),
            Record::Hashing,
            Record::End,
        ];
        Self { chunk: Chunk::of(names.chain(others)), now: MS, correlation: 0 }
    }

    fn push(&mut self, record: Record) {
        self.chunk.push(self.now as i64, &record);
    }

    fn work(&mut self, device: u32, duration: u64) -> GpuWork {
        self.correlation += 1;
        GpuWork { duration, device, stream: 7, correlation: self.correlation }
    }

    /// A blocking copy of 10 MB in 1 ms, which takes 3 ms to hash.
    fn copy(&mut self, kind: u8, device: u32, contents: u64) -> &mut Self {
        self.batch(kind, device, &[contents])
    }

    /// The same bytes in equal parts, which CUPTI reports as one copy.
    fn batch(&mut self, kind: u8, device: u32, parts: &[u64]) -> &mut Self {
        let (work, bytes, site) = (self.work(device, MS), 10 * MB, Some(3));
        let (correlation, count) = (work.correlation, parts.len() as u64);
        self.push(Record::Call(Call {
            duration: MS,
            thread: 1,
            function: 0,
            correlation,
            site,
            takeover: None,
            memory: None,
        }));
        self.push(Record::Copy { work, kind, from: 1, to: 1, bytes });
        self.now += MS;
        for &contents in parts {
            self.push(Record::Hashed(Hashed {
                duration: 3 * MS / count,
                correlation,
                bytes: bytes / count,
                hash: NonZeroU64::new(contents).unwrap(),
                was_in_stream: false,
            }));
            self.now += 3 * MS / count;
        }
        self
    }

    /// Adds a launch after a long stall, in a process with 100 MB pinned and 10 GB on the GPU.
    fn launch(&mut self, name: u32, duration: Option<u64>, counts: &[(Counter, u64)]) -> &mut Self {
        self.now += 50 * MS;
        let work = self.work(0, duration.unwrap_or(0));
        let zeros = [SystemLoads, SystemStores, DeviceLoads, DeviceStores, DramRead, DramWritten]
            .map(|it| (it, 0));
        self.push(Record::Counted(Counted {
            device: 0,
            correlation: work.correlation,
            name,
            site: Some(3),
            allocated: Allocated { system: 100 * MB, device: 10_000 * MB },
            counts: zeros.iter().chain(counts).copied().collect(),
        }));
        if duration.is_some() {
            self.push(Record::Kernel { work, name });
        }
        self.now += work.duration;
        self
    }

    fn saved(&self) -> NamedTempFile {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, [header(0), self.chunk.framed(1)].concat()).unwrap();
        file
    }

    fn run<T>(&self, words: &str, run: impl FnOnce(&mut Command) -> T) -> T {
        run(busway_with(&format!("report --pinned-rate 50GB/s{words}")).arg(self.saved().path()))
    }

    fn report(&self) -> Value {
        self.run("", json)
    }
}

fn ids(report: &Value) -> Vec<&str> {
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|found| found["id"].as_str().unwrap())
        .collect()
}

/// A finding's saving, in milliseconds.
fn saving(report: &Value, id: &str) -> f64 {
    finding(report, id)
        .map_or(0.0, |found| (found["saving_ns"].as_f64().unwrap() / 1e5).round() / 10.0)
}

fn evidence(report: &Value) -> &str {
    report["findings"][0]["evidence"].as_str().unwrap()
}

fn sectors(megabytes: u64) -> u64 {
    megabytes * MB / SECTOR
}

#[test]
fn a_batch_is_repeated_only_where_all_its_parts_are() {
    let mut program = Program::new();
    for parts in [[1, 2], [1, 3], [2, 1], [1, 2], [4, 2], [1, 2]] {
        program.batch(H2D, 0, &parts);
    }
    let report = program.report();
    assert_eq!(report["contents"]["hashed_bytes"], 60 * MB);
    assert_eq!(saving(&report, "repeated-upload"), 2.0);
}

#[test]
fn redundant_copies_are_classified_by_the_direction_of_the_last_copy() {
    let cases: [(&[_], _); 7] = [
        (&[(H2D, 0, 1), (H2D, 0, 1), (H2D, 0, 2), (H2D, 0, 1)], [2.0, 0.0]),
        (&[(H2D, 0, 1), (H2D, 1, 1), (H2D, 0, 2)], [0.0, 0.0]),
        (&[(H2D, 0, 1), (D2H, 0, 1)], [0.0, 1.0]),
        (&[(D2H, 0, 1), (H2D, 0, 1)], [0.0, 2.0]),
        (&[(D2H, 0, 1), (H2D, 1, 1), (H2D, 1, 1)], [1.0, 2.0]),
        (&[(H2D, 0, 1), (D2H, 0, 2), (H2D, 0, 1), (D2H, 0, 2)], [1.0, 0.0]),
        (&[(D2H, 0, 1), (H2D, 0, 2)], [0.0, 0.0]),
    ];
    for (copies, expected) in cases {
        let mut program = Program::new();
        program.copy(H2D, 0, 98);
        copies
            .iter()
            .for_each(|&(kind, device, contents)| _ = program.copy(kind, device, contents));
        let report = program.copy(H2D, 0, 99).report();
        assert_eq!(
            ["repeated-upload", "round-trip"].map(|id| saving(&report, id)),
            expected,
            "{copies:?}"
        );
    }
}

#[test]
fn the_time_of_hashing_is_not_blamed_on_the_host_but_its_own_is() {
    let mut program = Program::new();
    (1..=10).for_each(|contents| _ = program.copy(H2D, 0, contents));
    let report = program.report();
    let span = report["devices"][0]["span_ns"].as_u64().unwrap();
    assert_eq!((ids(&report), span / 1000), (vec!["pageable"], 10_000));
    program.now += 30 * MS;
    assert_eq!(saving(&program.copy(H2D, 0, 11).report(), "host-bound"), 30.0);
}

#[test]
fn redundant_copies_are_still_found_beside_counters() {
    let mut program = Program::new();
    (0..5).for_each(|_| _ = program.copy(H2D, 0, 1).launch(1, Some(MS), &[]));
    let report = program.report();
    assert_eq!(ids(&report), ["repeated-upload", "pageable"]);
    assert_eq!(["repeated-upload", "pageable"].map(|id| saving(&report, id)), [4.0; 2]);
}

#[test]
fn a_zero_copy_kernel_is_transfer_bound_and_its_stalls_are_no_finding() {
    let mut program = Program::new();
    let streaming =
        [(SystemLoads, sectors(92)), (SystemRequests, sectors(92) / 4), (DeviceLoadRequests, 0)];
    let report = program.launch(1, Some(2 * MS), &streaming).report();
    assert_eq!((ids(&report), saving(&report, "zero-copy")), (vec!["zero-copy"], 1.9));
    assert_eq!(
        (&report["verdict"], &report["findings"][0]["sites"]),
        (&json!("transfer-bound"), &json!(["here.py:1"]))
    );
    assert!(!evidence(&report).contains("again") && !evidence(&report).contains("uncoalesced"));
    assert_eq!(report["what_if"]["resident"]["span_ns"], 92_000);
    let kernel = &report["buffers"]["kernels"][0];
    assert_eq!(
        (&kernel["system"]["share"], &kernel["sectors_per_request"]),
        (&json!(0.92), &json!(4.0))
    );

    let report = program.launch(1, Some(2 * MS), &streaming).report();
    assert!(
        ids(&report) == ["zero-copy"] && evidence(&report).contains("same buffers again"),
        "{report}"
    );
    assert!(program.run(" --fail-above 99%", |it| it.output().unwrap().status.code()) == Some(1));
    assert_eq!(program.run(" --start 1ms", json)["buffers"]["total"]["launches"], 1);
}

#[test]
fn uncoalesced_and_repeated_reads_are_named_on_either_kind_of_gpu() {
    let uncoalesced = |requests| {
        Program::new().launch(1, Some(2 * MS), &[(SystemLoads, sectors(20)), requests]).report()
    };
    for requests in [(SystemRequests, sectors(20)), (WarpLoads, sectors(20) / 32)] {
        assert!(evidence(&uncoalesced(requests)).contains("small and uncoalesced"), "{requests:?}");
    }
    // At a fifth of the PCIe bandwidth, coalesced requests are not the bottleneck.
    assert_eq!(ids(&uncoalesced((WarpLoads, sectors(20) / 16))), [""; 0]);
    let report = Program::new().launch(1, Some(20 * MS), &[(SystemLoads, sectors(800))]).report();
    assert!(evidence(&report).contains("same data again: one launch loads 8.0 times"), "{report}");
}

#[test]
fn loads_far_faster_than_the_measured_link_are_l2_hits() {
    for (megabytes, expected) in [(50, &["zero-copy"][..]), (500, &[])] {
        let mut program = Program::new();
        program.push(Record::Machine(include_str!("machines/v1-h200.json").to_owned()));
        let file = program.launch(1, Some(MS), &[(SystemLoads, sectors(megabytes))]).saved();
        assert_eq!(ids(&json(busway_with("report").arg(file.path()))), expected);
    }
}

#[test]
fn the_advice_on_device_memory_fits_the_counters() {
    let at_the_limit = |milliseconds: u64, sectors_per_request: u64| {
        let (loads, read) = (sectors(900 * milliseconds), 900 * milliseconds * MB);
        let counts = [
            (DeviceLoads, loads),
            (DramRead, read),
            (DeviceLoadRequests, loads / sectors_per_request),
        ];
        let report = Program::new().launch(1, Some(milliseconds * MS), &counts).report();
        assert_eq!(
            (ids(&report), &report["verdict"]),
            (vec!["device-memory"], &json!("compute-bound"))
        );
        (
            saving(&report, "device-memory"),
            report["findings"][0]["advice"].as_str().unwrap().to_owned(),
        )
    };
    let cases =
        [(10, 4, 5.0, "more GPUs"), (10, 1, 7.5, "neighbouring"), (100, 4, 88.9, "shared memory")];
    for (milliseconds, sectors, expected, words) in cases {
        let (saving, advice) = at_the_limit(milliseconds, sectors);
        assert!(saving == expected && advice.contains(words), "{saving}: {advice}");
    }
    let cached = [(DeviceLoads, sectors(2000)), (DramRead, 200 * MB)];
    let report = Program::new().launch(1, Some(MS), &cached).report();
    assert_eq!((ids(&report), &report["buffers"]["total"]["l2_hit_rate"]), (vec![], &json!(0.9)));
}

#[test]
fn a_kernel_that_was_not_traced_takes_its_time_from_its_counters() {
    let report = Program::new()
        .launch(1, None, &[(SystemLoads, sectors(92)), (Nanoseconds, 2 * MS)])
        .report();
    assert_eq!(
        (saving(&report, "zero-copy"), &report["devices"][0]["kernel_count"]),
        (1.9, &json!(1))
    );
}

#[test]
fn the_page_charts_each_kernel_and_names_stay_text() {
    let mut program = Program::new();
    program.launch(
        1,
        Some(2 * MS),
        &[(SystemLoads, sectors(92)), (DeviceStores, sectors(92)), (DramWritten, 60 * MB)],
    );
    program.launch(
        2,
        Some(MS),
        &[(DeviceLoads, sectors(900)), (DramRead, 700 * MB), (WarpLoads, sectors(900) / 4)],
    );
    let page = program.run(" --format html", |it| printed(it.output().unwrap()));
    assert_eq!(page.matches("class=\"memories\"").count(), 3);
    assert!(
        page.contains("loads 92.0 MB (92%)") && page.contains("22% hits") && !page.contains("<img"),
        "{page}"
    );
}
