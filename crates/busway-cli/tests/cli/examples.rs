//! Recordings of real programs on an H200, which every later release must read. Those of the examples
//! for idle time are in format 2, but for `host_bound`. That is `host_work.py` in format 1, without stacks.

use std::{fs, path::Path};

use serde_json::Value;

use crate::common::{busway, json};

#[test]
fn each_example_gets_its_finding_at_its_line_and_predicts_its_fixed_version() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/examples");
    let cases: Value =
        serde_json::from_slice(&fs::read(folder.join("cases.json")).unwrap()).unwrap();
    let mut errors = Vec::new();
    for (name, case) in cases.as_object().unwrap() {
        let [slow, twin] = ["", "_fixed"].map(|form| report_on(&format!("examples/{name}{form}")));
        let (first, number) = (&slow["findings"][0], |value: &Value| value.as_f64().unwrap());
        assert!(first["id"] == name.replace('_', "-") && slow["warnings"][0].is_null(), "{slow}");
        let line = format!("{} ", case["site"].as_str().unwrap());
        assert!(first["sites"][0].as_str().unwrap_or("no line").starts_with(&line), "{first}");

        let saving = number(&first["saving_ns"]);
        let mut left =
            twin["findings"].as_array().unwrap().iter().filter(|it| it["id"] == first["id"]);
        assert!(left.all(|other| 5.0 * number(&other["saving_ns"]) < saving), "{twin}");

        let predicted = (span(&slow) - saving) / 1e9;
        errors.push((predicted / number(&case["after_s"]) - 1.0).abs());
    }
    errors.sort_by(f64::total_cmp);
    assert!(errors.len() == 19 && errors[9] < 0.1, "{errors:?}");
}

fn span(report: &Value) -> f64 {
    let parts = ["compute_ns", "transfer_ns", "communication_ns", "host_ns"];
    parts.iter().map(|part| report["split"][part].as_f64().unwrap()).sum()
}

fn report_on(name: &str) -> Value {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli");
    json(busway().arg("report").arg(folder.join(format!("{name}.busway.gz"))))
}

#[test]
fn the_recorders_cost_is_out_of_the_verdict_and_in_the_totals() {
    let report = report_on("examples/launch_bound");
    let [overhead, whole, warm_up] =
        [&report["split"]["overhead_ns"], &report["devices"][0]["span_ns"], &report["warm_up_ns"]]
            .map(|time| time.as_f64().unwrap());
    let launches = report["devices"][0]["kernel_count"].as_f64().unwrap();
    assert!((overhead / launches - 3_000.0).abs() < 100.0, "{overhead} for {launches}");
    assert_eq!(span(&report) + overhead + warm_up, whole);
}

/// Twice the workers made it 1.50 times as fast, and pinning no faster.
#[test]
fn a_loop_that_waits_for_its_workers_is_not_promised_a_gain_from_pinning() {
    let report = report_on("traces/resnet_workers");
    let [first, second] = [0, 1].map(|index| &report["findings"][index]);
    let speed_up =
        |finding: &Value| 1.0 / (1.0 - finding["saving_ns"].as_f64().unwrap() / span(&report));
    assert!(first["id"] == "data-loading" && speed_up(first) > 1.25, "{first}");
    assert!(second["id"] == "pageable" && speed_up(second) < 1.1, "{second}");
}

#[test]
fn a_trainers_windows_open_whole_and_name_its_checkpoints() {
    let report = report_on("traces/trainer_every");
    assert_eq!(report["history"].as_array().unwrap().len(), 11);
    let (first, window) = (&report["findings"][0], &report["history"][9]);
    assert!(first["fixes"].to_string().contains("save_steps"), "{first}");
    assert!(
        window["start_ns"] == 45_000_000_000u64
            && window["findings"][0]["site"] == first["sites"][0]
    );
}
