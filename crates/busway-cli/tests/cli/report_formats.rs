//! `busway report` on made-up traces from each profiler, and the findings that no recording shows.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{
    common::{busway_with, json},
    report::{kernel, refusal, trace_file},
};

/// An export with two kernels, 10 ms apart, and whatever `rows` adds.
fn nsight(rows: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let tables = "
        CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value);
        CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, streamId, shortName);
        CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY (start, end, copyKind, srcKind, bytes);
        CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, nameId);
        INSERT INTO StringIds VALUES (1, 'gemm'), (2, 'cudaHostAlloc_v3020'), (3, 'cudaFree_v3020');
        INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (0, 1000, 0, 7, 1), (9999000, 10000000, 0, 7, 1);";
    rusqlite::Connection::open(&file).unwrap().execute_batch(&format!("{tables}{rows}")).unwrap();
    file
}

fn report(file: &NamedTempFile) -> Value {
    json(busway_with("report --pinned-rate 25GB/s").arg(file.path()))
}

#[test]
fn each_other_cause_comes_first() {
    let copy = |kind, source, bytes| {
        format!(
            "INSERT INTO CUPTI_ACTIVITY_KIND_MEMCPY VALUES (2000, 9990000, {kind}, {source}, {bytes});"
        )
    };
    let calls = |name| {
        let row = |index| {
            format!("({}, {}, 1, {name})", index * 2_000_000 + 5000, index * 2_000_000 + 1_900_000)
        };
        format!(
            "INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES {};",
            [0, 1, 2, 3, 4].map(row).join(",")
        )
    };
    let first = |rows: &str| report(&nsight(rows))["findings"][0]["id"].clone();
    assert_eq!(first(&copy(11, 4, 1 << 20)), "page-migration");
    assert_eq!(first(&copy(10, 2, 1 << 20)), "peer-traffic");
    assert_eq!(first(&copy(1, 1, 64 << 20)), "slow-link");
    assert_eq!(first(&copy(1, 0, 64 << 20)), "pageable");
    assert_eq!(first(&calls(2)), "pin-churn");
    assert_eq!(first(&calls(3)), "alloc-churn");
    assert_eq!(first(""), "host-bound");
}

#[test]
fn an_nsys_report_goes_through_nsys_or_says_how() {
    let (export, folder) = (nsight(""), tempfile::tempdir().unwrap());
    let file = folder.path().join("run.nsys-rep");
    fs::write(&file, "NVIDIA Tegra Profiler Report 2026").unwrap();
    let mut command = busway_with("report");
    command.arg(&file).env("PATH", folder.path()).env("EXPORT", export.path());
    assert!(refusal(&mut command, 2).contains("nsys export --type sqlite"));

    let nsys = folder.path().join("nsys");
    fs::write(&nsys, "#!/bin/sh\n[ \"$4\" = --output ] && /bin/cp \"$EXPORT\" \"$5\"\n").unwrap();
    fs::set_permissions(&nsys, fs::Permissions::from_mode(0o755)).unwrap();
    assert_eq!(json(&mut command)["devices"][0]["kernel_count"], 2);

    let said = refusal(command.env("EXPORT", folder.path().join("gone")), 2);
    assert!(said.contains("No such file") && said.contains("the file is whole"), "{said}");
}

#[test]
fn xla_counts_a_copy_on_its_stream_and_not_on_the_host() {
    let copy = |pid| json!({"ph": "X", "pid": pid, "tid": 1, "name": "MemcpyH2D", "ts": 5, "dur": 2, "args": {"memcpy_details": "kind_src:pinned size:4096 dest:0"}});
    let name = |pid, what, name| json!({"ph": "M", "pid": pid, "tid": 1, "name": what, "args": {"name": name}});
    let result = report(&trace_file([
        copy(1),
        copy(2),
        name(1, "process_name", "/device:GPU:3"),
        name(1, "thread_name", "Stream #14"),
        name(2, "process_name", "/host:CPU"),
    ]));
    let expected =
        json!({"HtoD/pinned": {"count": 1, "bytes": 4096, "dur_ns": 2000, "no_bytes": 0}});
    assert_eq!(
        (&result["devices"][0]["id"], &result["devices"][0]["copies"]),
        (&json!(3), &expected)
    );
}

#[test]
fn a_whole_number_may_have_a_point() {
    let copy = json!({"ph": "X", "cat": "gpu_memcpy", "name": "Memcpy HtoD (Pinned -> Device)", "ts": 5, "dur": 2, "args": {"device": 1.0, "bytes": 4000.0}});
    let result = report(&trace_file([kernel("k", 0, 1), copy]));
    assert_eq!(result["devices"][1]["copies"]["HtoD/pinned"]["bytes"], 4000);
}
