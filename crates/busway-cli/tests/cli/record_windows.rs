//! `busway record --every`.

use std::fs;

use serde_json::Value;

use crate::{
    common::{printed, text},
    record_fixture::{RecordFixture, uploads},
    record_samples::NATIVE,
    report::refusal,
};

const OPTIONS: &str = "--duration 300ms --every 600ms";

fn fixture() -> RecordFixture {
    RecordFixture::of("idle", NATIVE, &["-g", "-O2"])
}

fn files(fixture: &RecordFixture) -> Vec<String> {
    let names = fs::read_dir(fixture.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.into_string().unwrap()).filter(|name| name.contains("busway")).collect()
}

fn verdicts(report: &Value) -> Vec<(i64, &str)> {
    let windows = report["history"].as_array().unwrap().iter();
    windows.map(|it| (it["start_ns"].as_i64().unwrap(), it["verdict"].as_str().unwrap())).collect()
}

#[test]
fn the_recording_holds_the_last_window_with_work_and_a_summary_of_each() {
    let fixture = fixture();
    let mut command = fixture.record(&format!("{OPTIONS} -o page.html --save job.busway sh -c"));
    let output = command.arg("./idle loop loop; sleep 1.5; exit 3").output().unwrap();
    let stderr = text(&output.stderr);
    assert_eq!(output.status.code(), Some(3), "{stderr}");
    assert_eq!(files(&fixture), ["job.busway"]);

    let report = fixture.report("job.busway");
    let windows = verdicts(&report);
    let starts = (0..).step_by(600_000_000);
    assert!(windows.iter().zip(starts).all(|(window, start)| window.0 == start), "{windows:?}");
    let busy = windows.iter().filter(|window| window.1 != "no-gpu-work").count();
    assert!(busy >= 3 && windows.last().unwrap().1 == "no-gpu-work", "{windows:?}");
    assert_eq!(stderr.matches("busway: at 0:00:").count(), windows.len(), "{stderr}");
    // At one copy in 2 ms, three windows would hold 450.
    assert!((1..=400).contains(&uploads(&report)), "{report}");
    assert!(report["warnings"][0].is_null(), "{report}");
    assert!(fs::read_to_string(fixture.path("page.html")).unwrap().contains("How it changed"));
}

#[test]
fn a_stall_that_outlasts_its_window_is_idle_time() {
    let fixture = fixture();
    printed(fixture.record("-q --duration 2s --every 1h ./idle sleep linger").output().unwrap());
    let report = fixture.report("idle.busway");
    let last_copy = report["devices"][0]["span_ns"].as_u64().unwrap();
    assert!(report["split"]["host_ns"].as_u64().unwrap() > last_copy + 200_000_000, "{report}");
}

#[test]
fn a_window_without_its_file_does_not_end_the_recording() {
    let fixture = fixture();
    let mut command = fixture.record(&format!("-q {OPTIONS} --save job.busway sh -c"));
    printed(command.arg("rm busway-windows-*/0.busway; ./idle loop").output().unwrap());
    assert!(uploads(&fixture.report("job.busway")) > 0);
}

#[test]
fn a_window_that_cannot_be_saved_is_kept_where_the_message_says() {
    let fixture = fixture();
    let mut command = fixture.record(&format!("{OPTIONS} --save job.busway sh -c"));
    let output =
        command.arg("name=$(echo job.*); rm $name; mkdir $name; ./idle loop").output().unwrap();
    let stderr = text(&output.stderr);
    let kept = stderr.rsplit_once("saved \"").and_then(|it| it.1.split_once('"')).expect(&stderr).0;
    assert!(stderr.contains("cannot write") && uploads(&fixture.report(kept)) > 0, "{stderr}");
    assert_eq!(fs::read_dir(fixture.path(kept).parent().unwrap()).unwrap().count(), 1);
}

#[test]
fn a_job_that_ends_in_its_first_window_is_still_reported() {
    let fixture = fixture();
    let output = fixture.record("--duration 1h --every 2h ./idle sleep").output().unwrap();
    assert!(text(&output.stderr).contains("Host-bound"), "{output:?}");
    assert_eq!(files(&fixture), ["idle.busway"]);
    assert_eq!(uploads(&fixture.report("idle.busway")), 2);
}

#[test]
fn windows_without_work_replace_nothing_and_leave_nothing() {
    let fixture = fixture();
    printed(fixture.record("./idle").output().unwrap());
    let before = fs::read(fixture.path("idle.busway")).unwrap();
    let words = format!("{OPTIONS} --force --save idle.busway sleep 1.5");
    assert!(refusal(&mut fixture.record(&words), 0).contains("is as it was"));
    assert!(refusal(&mut fixture.record(&format!("{OPTIONS} true")), 0).contains("no GPU work"));
    refusal(&mut fixture.record(&format!("{OPTIONS} ./missing")), 127);
    assert_eq!(files(&fixture), ["idle.busway"]);
    assert_eq!(fs::read(fixture.path("idle.busway")).unwrap(), before);
}

#[test]
fn options_that_cannot_repeat_are_refused() {
    let fixture = fixture();
    for (options, reason) in [
        ("--every 1s", "--duration"),
        ("--every 1s --duration 1s", "longer than --duration"),
        ("--every 2ms --duration 1ms", "at least 100"),
        ("--every 2s --duration 1s --counters", "--counters"),
        ("--every 2s --duration 1s --save -", "give --save a file"),
    ] {
        let message = refusal(&mut fixture.record(&format!("{options} ./idle")), 2);
        assert!(message.contains(reason), "{message}");
    }
    assert_eq!(files(&fixture), [""; 0]);
}
