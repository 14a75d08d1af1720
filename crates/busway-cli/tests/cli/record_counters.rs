//! `busway record --counters`: exact bytes, and a program that neither hangs nor changes.

use std::fs;

use serde_json::{Value, json};
use test_support::on_gpu;

use crate::{
    common::{busway_with, json},
    scenarios::{
        ROUNDS, SIZE, buffers_fixture, finding, line_marked, record_scenario, record_scenario_with,
    },
};

/// How many launches were counted, and how many kernels were not.
fn coverage(report: &Value) -> [u64; 2] {
    let buffers = &report["buffers"];
    [&buffers["total"]["launches"], &buffers["uncounted_kernels"]]
        .map(|count| count.as_u64().unwrap_or(0))
}

#[track_caller]
fn assert_bytes(report: &Value, expected: [u64; 4]) {
    let total = &report["buffers"]["total"];
    let counted =
        ["system", "device"].map(|it| [&total[it]["loaded_bytes"], &total[it]["stored_bytes"]]);
    // A GPU also counts what CUPTI adds to each kernel.
    let slack = if on_gpu() { expected.iter().sum::<u64>() / 100 } else { 0 };
    let is_near =
        |(counted, expected): (&&Value, u64)| counted.as_u64().unwrap().abs_diff(expected) <= slack;
    assert!(counted.as_flattened().iter().zip(expected).all(is_near), "{total}");
}

#[test]
fn bytes_are_counted_by_memory_and_zero_copy_is_found_at_its_line() {
    let fixture = buffers_fixture();
    let report = record_scenario(&fixture, "--counters --contents", "across within same");
    let streamed = ROUNDS as u64 * SIZE;
    assert_bytes(&report, [streamed, SIZE / 4, SIZE / 4 + SIZE, streamed + SIZE]);
    assert_eq!((coverage(&report), &report["warnings"]), ([22, 0], &json!([])));
    assert_eq!(report["buffers"]["kernels"][0]["name"], "copy");
    assert!(report["split"]["host_ns"].as_u64().unwrap() < 1000, "idle time is cut out");
    assert_eq!(report["contents"]["hashed_bytes"], streamed);

    // The rate caps a launch's saving, so one that a busy host stalls cannot outweigh the loop.
    let slow_link = json(busway_with("report --pinned-rate 1GB/s").arg(fixture.path("it.busway")));
    let found = finding(&slow_link, "zero-copy").unwrap();
    assert!(found["sites"][0].as_str().unwrap().starts_with(&line_marked("launches")), "{found}");
    assert!(found["evidence"].as_str().unwrap().contains("the same buffers again"), "{found}");
}

#[test]
fn threads_take_turns_through_several_batches() {
    let report = record_scenario(&buffers_fixture(), "--counters", "threads");
    assert_eq!(coverage(&report), [300, 0]);
    if !on_gpu() {
        assert_bytes(&report, [0, 0, 300 * 4096, 300 * 4096]);
    }
}

#[test]
fn a_capture_is_left_alone_and_its_graph_is_one_launch() {
    let report = record_scenario(&buffers_fixture(), "--counters", "within graph within");
    let kernels = report["buffers"]["kernels"].as_array().unwrap();
    let graph = kernels.iter().find(|kernel| kernel["name"] == "CUDA graph");
    assert_eq!((coverage(&report)[0], &graph.unwrap()["launches"]), (3, &json!(1)), "{report}");
}

#[test]
fn nothing_is_counted_while_work_waits_for_the_program() {
    let fixture = buffers_fixture();
    assert_eq!(
        coverage(&record_scenario(&fixture, "--counters", "within gate release within")),
        [2, 1]
    );
    if !on_gpu() {
        assert_eq!(
            coverage(&record_scenario(&fixture, "--counters", "within collective release within")),
            [2, 2]
        );
        assert_eq!(
            coverage(&record_scenario(&fixture, "--counters", "within later forever"))[0],
            1
        );
    }
}

#[test]
fn a_kernel_that_waits_for_the_program_holds_it_up_only_once() {
    test_support::needs_test_driver();
    let report = record_scenario(&buffers_fixture(), "--counters", "spinning within");
    assert_eq!(coverage(&report), [1, 2 * ROUNDS as u64]);
    assert_bytes(&report, [0, 0, SIZE, SIZE]);
    assert!(report["warnings"][0].as_str().unwrap().contains("spin ran for over"), "{report}");
}

#[test]
fn counting_follows_contexts_as_they_come_and_go() {
    let fixture = buffers_fixture();
    let scenarios = format!(
        "within reset within context within{}",
        if on_gpu() { "" } else { " next-gpu within" }
    );
    let (report, stderr) = record_scenario_with(&fixture, "--counters", &scenarios, |it| {
        it.env("TEST_DRIVER_GPUS", "2")
    });
    assert_eq!((coverage(&report), &stderr[..]), ([if on_gpu() { 3 } else { 4 }, 0], ""));
}

#[test]
fn a_window_knows_the_work_from_before_it_and_counts_none_after_it() {
    let fixture = buffers_fixture();
    assert_eq!(
        coverage(&record_scenario(
            &fixture,
            "--counters --delay 500ms",
            "within gate later release within"
        ))[1],
        1
    );
    assert!(
        coverage(&record_scenario(&fixture, "--counters --duration 500ms", "within later across"))
            [0]
            <= 1
    );
}

#[test]
fn without_the_rights_the_fix_is_printed_and_the_rest_recorded() {
    test_support::needs_test_driver();
    let (report, stderr) =
        record_scenario_with(&buffers_fixture(), "--counters", "across same", |command| {
            command.env("TEST_DRIVER_PROFILER_FAILS", "1").env("TEST_DRIVER_PROFILER_ERROR", "35")
        });
    assert_eq!(stderr.matches("NVreg_RestrictProfilingToAdminUsers=0").count(), 1, "{stderr}");
    assert!(report["warnings"][0].as_str().unwrap().contains("--cap-add SYS_ADMIN"));
    let device = &report["devices"][0];
    assert_eq!((&report["buffers"], &device["kernel_count"]), (&Value::Null, &json!(21)));
    assert_eq!(device["copies"]["HtoD/pageable"]["count"], ROUNDS);
}

#[test]
fn any_call_of_the_profiler_may_fail() {
    test_support::needs_test_driver();
    let (fixture, mut failures) = (buffers_fixture(), 0);
    // Choosing the metrics takes the calls in between, which are all alike.
    for call in (0..12).chain(70..110) {
        let (report, stderr) =
            record_scenario_with(&fixture, "--counters", "within within", |command| {
                command.env("TEST_DRIVER_PROFILER_FAILS", call.to_string())
            });
        assert_eq!(report["devices"][0]["kernel_count"], 2, "call {call}: {stderr}");
        failures += stderr.matches("goes on without counters").count();
    }
    assert!((20..50).contains(&failures), "{failures}");
}

#[test]
fn a_cupti_without_the_profiler_still_records() {
    test_support::needs_test_driver();
    let (fixture, name) = (buffers_fixture(), b"cuptiRangeProfilerEnable\0");
    let mut library = fs::read(test_support::driver_dir().join("libcuda.so.1")).unwrap();
    let found = library.windows(name.len()).position(|bytes| bytes == name).unwrap();
    library[found] = b'x';
    fs::write(fixture.path("libcuda.so.1"), library).unwrap();
    let (report, stderr) =
        record_scenario_with(&fixture, "--counters", "within", |command| command);
    assert!(stderr.contains("pip install --upgrade"), "{stderr}");
    assert_eq!(report["devices"][0]["kernel_count"], 1);
}
