//! `busway report`, on traces recorded on an H200 and on made-up ones.

use std::{fs, path::PathBuf, process::Command};

use serde_json::{Value, json};

use crate::common::{busway_with, json, printed, text};

pub fn recorded(name: &str) -> PathBuf {
    let folder = if name.starts_with("round_trip") { "recordings" } else { "tests/cli/traces" };
    [env!("CARGO_MANIFEST_DIR"), folder, name].iter().collect()
}

fn report(options: &str, name: &str) -> Command {
    let mut command = busway_with(format!("report {options}").trim());
    command.arg(recorded(&format!("{name}.json.gz")));
    command
}

pub fn kernel(name: &str, start: u64, duration: u64) -> Value {
    json!({"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "ts": start, "dur": duration, "args": {"device": 0, "stream": 7}})
}

pub fn trace_file(events: impl IntoIterator<Item = Value>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!({"traceEvents": Value::from_iter(events)}).to_string()).unwrap();
    file
}

#[track_caller]
pub fn refusal(command: &mut Command, status: i32) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{}", text(&output.stderr));
    text(&output.stderr)
}

#[test]
fn each_known_cause_comes_first_and_its_fix_is_predicted() {
    let cases: Value = serde_json::from_slice(&fs::read(recorded("cases.json")).unwrap()).unwrap();
    let mut errors = Vec::new();
    for (name, case) in cases["cases"].as_object().unwrap() {
        let result = json(&mut report("--pinned-rate 55GB/s", name));
        assert_eq!(result["findings"][0]["id"].as_str().unwrap_or("none"), case["cause"], "{name}");
        for fix in ["pin", "resident", "overlap"] {
            let predicted = result["what_if"][fix]["span_ns"].as_f64().unwrap() / 1e9;
            errors.extend(
                case["seconds_after"][fix]
                    .as_f64()
                    .map(|measured| (predicted / measured - 1.0).abs()),
            );
        }
    }
    assert!(errors.len() == 5 && errors.iter().all(|&error| error < 0.2), "{errors:?}");
}

#[test]
fn the_gate_fails_only_above_its_limit() {
    assert!(refusal(&mut report("--fail-above 20%", "resnet50"), 1).contains("above 20%"));
    assert!(
        printed(report("--fail-above 20%", "compute_bound").output().unwrap())
            .starts_with("Compute-bound")
    );
    assert!(refusal(&mut report("--fail-above 0.2", "resnet50"), 2).contains("such as 20%"));
    assert!(
        refusal(&mut report("--fail-above 20% --start 9s", "resnet50"), 1).contains("no GPU work")
    );
}

#[test]
fn a_selection_keeps_what_starts_in_it() {
    let step = json!({"ph": "X", "cat": "user_annotation", "name": "ProfilerStep#2", "pid": 1, "tid": 1, "ts": 2500, "dur": 2000});
    let file = trace_file((0..10).map(|index| kernel("k", 1000 * index, 500)).chain([step]));
    let with = |options: &str| {
        let mut command = busway_with(&format!("report {options}"));
        command.arg(file.path());
        command
    };
    for (options, kernels) in
        [("--start 0 --end 4ms", 4), ("--start 7ms", 3), ("--range ProfilerStep", 2)]
    {
        assert_eq!(json(&mut with(options))["devices"][0]["kernel_count"], kernels, "{options}");
    }
    assert!(refusal(&mut with("--range step"), 2).contains("It has ProfilerStep#2"));
    assert!(refusal(&mut with("--start 2ms --end 1ms"), 2).contains("later than"));
}

#[test]
fn the_straggler_is_the_rank_that_the_others_wait_for() {
    let ranks = [100, 900, 200].map(|own| {
        trace_file([kernel("gemm", 0, own), kernel("ncclDevKernel_AllReduce", own, 1000 - own)])
    });
    let result = json(busway_with("report").args(ranks.iter().map(|file| file.path())));
    assert_eq!(result["file"], ranks[1].path().to_str().unwrap());
    assert_eq!(result["devices"][2]["split"]["communication_ns"], 800_000);
}

#[test]
fn waiting_behind_other_work_is_not_blamed_on_a_small_copy() {
    let call = json!({"ph": "X", "cat": "cuda_runtime", "name": "cudaMemcpyAsync", "pid": 1, "tid": 1, "ts": 10, "dur": 90_000, "args": {"correlation": 1}});
    let copy = json!({"ph": "X", "cat": "gpu_memcpy", "name": "Memcpy DtoH (Device -> Pageable)", "pid": 0, "tid": 7, "ts": 90_000, "dur": 2,
        "args": {"device": 0, "stream": 7, "bytes": 8, "correlation": 1}});
    let file = trace_file([kernel("k", 0, 100), call, kernel("k", 89_000, 900), copy]);
    let result = json(busway_with("report").arg(file.path()));
    assert!(result["split"]["transfer_ns"].as_i64().unwrap() < 1_000_000, "{}", result["split"]);
}

#[test]
fn the_ceiling_names_its_source() {
    let basis = |command: &mut Command| json(command)["ceiling"]["basis"].clone();
    assert_eq!(basis(&mut report("", "resnet50")), "assumed");
    assert_eq!(basis(&mut report("", "link_saturated")), "trace");
    let machine = concat!(env!("CARGO_MANIFEST_DIR"), "/recordings/h200.json");
    assert_eq!(basis(report("", "resnet50").args(["--machine", machine])), "given");
    assert!(refusal(busway_with("report").arg(machine), 2).contains("not a GPU trace"));
}

#[test]
fn half_the_lanes_take_twice_as_long_on_a_saturated_link() {
    let result = json(&mut report("--link gen4x16 --link gen4x8", "link_saturated"));
    let [wide, narrow] = [0, 1].map(|index| result["hardware"][index]["span_ns"].as_f64().unwrap());
    assert!((1.9..2.05).contains(&(narrow / wide)), "{wide} {narrow}");
}

#[test]
fn a_truncated_trace_gives_what_it_holds() {
    let (whole, file) = (fs::read(recorded("resnet50.json.gz")).unwrap(), trace_file([]));
    fs::write(&file, &whole[..whole.len() * 3 / 4]).unwrap();
    let result = json(busway_with("report").arg(file.path()));
    assert!(result["devices"][0]["kernel_count"].as_u64() > Some(0));
    assert_eq!(result["warnings"].as_array().unwrap().len(), 1);
}

#[test]
fn perfetto_gets_every_kernel_and_copy() {
    let device = &json(&mut report("", "serial"))["devices"][0];
    let copies: u64 = device["copies"]
        .as_object()
        .unwrap()
        .values()
        .map(|kind| kind["count"].as_u64().unwrap())
        .sum();
    let trace: Value =
        serde_json::from_str(&printed(report("--format perfetto", "serial").output().unwrap()))
            .unwrap();
    let slices = trace["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event["ph"] == "X" && event["name"] != "memset");
    assert_eq!(slices.count() as u64, copies + device["kernel_count"].as_u64().unwrap());
}

#[test]
fn perfetto_gets_overlapping_kernels_on_tracks_of_their_own() {
    let file = trace_file([0, 8, 10, 30].map(|start| kernel("k", start, 10)));
    let output = busway_with("report --format perfetto").arg(file.path()).output().unwrap();
    let trace: Value = serde_json::from_str(&printed(output)).unwrap();
    let slices = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    assert_eq!(Vec::from_iter(slices.map(|slice| &slice["tid"])), [1, 2, 1, 1]);
}

#[test]
fn copies_of_a_few_megabytes_can_saturate_the_link() {
    let copy = |turn: u64| json!({"ph": "X", "cat": "gpu_memcpy", "name": "Memcpy HtoD (Pinned -> Device)", "ts": 82 * turn, "dur": 80, "args": {"device": 0, "stream": 7, "bytes": 2_000_000}});
    let file = trace_file((0..20).map(copy));
    let first = |rate: &str| {
        let mut command = busway_with(&format!("report --pinned-rate {rate}"));
        json(command.arg(file.path()))["findings"][0]["id"].clone()
    };
    assert_eq!(first("26GB/s"), "link-saturated");
    assert_ne!(first("200GB/s"), "link-saturated");
}

#[test]
fn compare_says_what_was_fixed() {
    let result = json(
        busway_with("compare").args(["serial.json.gz", "link_saturated.json.gz"].map(recorded)),
    );
    assert_eq!(
        (&result["fixed"], &result["new"]),
        (&json!(["no-overlap"]), &json!(["link-saturated"]))
    );
}
