//! `busway bench link`. On the test driver only the shape of its results means anything.

use std::{collections::BTreeSet, fs};

use serde_json::Value;
use test_support::on_gpu;

use crate::common::{busway_with, json, printed, text};

fn cases_in(list: &Value) -> BTreeSet<&str> {
    list.as_array().unwrap().iter().map(|item| item["case"].as_str().unwrap()).collect()
}

#[test]
fn every_case_is_measured_or_listed_with_its_reason() {
    let report =
        json(busway_with("bench link --size 2MiB --load-busy").env("TEST_DRIVER_GPUS", "2"));
    let (measured, failed) = (cases_in(&report["results"]), cases_in(&report["failures"]));
    assert_eq!(&measured | &failed, cases_in(&json(&mut busway_with("bench --list"))["cases"]));
    let reasons = report["failures"]
        .as_array()
        .unwrap()
        .iter()
        .map(|failure| failure["reason"].as_str().unwrap());
    let is_this_machines = |reason: &&str| {
        reason.contains("NUMA")
            || reason.contains("huge pages")
            || (on_gpu() && reason.contains("two GPUs"))
    };
    assert_eq!(reasons.filter(|reason| !is_this_machines(reason)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_curve_runs_from_four_bytes_and_is_drawn_from_the_saved_file() {
    let dir = tempfile::tempdir().unwrap();
    let report = json(
        busway_with("bench --only pinned --skip both,down --load-busy --save m.json")
            .current_dir(&dir),
    );
    assert_eq!(cases_in(&report["results"]), ["up/pinned"].into());
    let first = &report["results"][0];
    assert!(
        first["bytes"] == 4
            && first["wall"]["samples"].as_u64() >= Some(3)
            && first["on_gpu"]["median_ns"].is_u64()
    );
    assert_eq!(cases_in(&report["curves"]), ["up/pinned"].into());

    printed(busway_with("bench --machine m.json -o page.html").current_dir(&dir).output().unwrap());
    let page = fs::read_to_string(dir.path().join("page.html")).unwrap();
    assert_eq!(page.matches("<circle").count(), report["results"].as_array().unwrap().len());
}

#[test]
fn csv_has_a_row_for_each_result_and_failure_and_no_formula() {
    let dir = tempfile::tempdir().unwrap();
    let machine = r#"{"schema": 1, "kind": "machine", "gpus": [{}],
        "measurements": [{"case": "up/pinned", "gpu": 0, "bytes": 5000, "wall": {"median_ns": 100, "spread": 0.25, "samples": 5}}],
        "failures": [{"case": "all/up", "gpu": 0, "cause": "cannot-run", "reason": "=1+1, \"so\""}]}"#;
    fs::write(dir.path().join("m.json"), machine).unwrap();
    let csv = printed(
        busway_with("bench --machine m.json --format csv").current_dir(&dir).output().unwrap(),
    );
    let rows = [
        "up/pinned,0,,,5000,50.000000,,,50.000000,100,0.250000,5,",
        r#"all/up,0,,,,,,,,,,,"'=1+1, ""so""""#,
    ];
    assert_eq!(csv.lines().skip(1).collect::<Vec<_>>(), rows);
}

#[test]
fn wrong_bytes_and_a_busy_gpu_show_in_the_status() {
    test_support::needs_test_driver();
    for (setting, status, reason) in
        [("TEST_DRIVER_BAD_LINK", 1, "came out wrong"), ("TEST_DRIVER_BUSY", 3, "--load-busy")]
    {
        let output = busway_with("bench --only up/pinned,down/registered --size 64KiB")
            .env(setting, "1")
            .output()
            .unwrap();
        let report = text(&output.stdout);
        assert!(
            output.status.code() == Some(status)
                && report.contains("up/pinned, down/registered on GPU 0")
                && report.contains(reason),
            "{report}"
        );
    }
}

#[test]
fn an_unknown_case_is_refused() {
    let output = busway_with("bench --only pined").output().unwrap();
    assert!(output.status.code() == Some(2) && text(&output.stderr).contains("--list"));
}
