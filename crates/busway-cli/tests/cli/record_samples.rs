//! Idle time in a recording gets the stack that the host was running.

use std::{fs, path::Path};

use serde_json::Value;

use crate::{
    common::{plain, printed},
    record_fixture::{RecordFixture, pythons},
};

pub const NATIVE: &str = include_str!("programs/idle.c");
const PYTHON: &str = include_str!("programs/idle.py");

fn line(source: &str, mark: &str) -> usize {
    1 + source.lines().position(|line| line.ends_with(mark)).unwrap()
}

/// The first finding's id, its evidence and its first site.
fn first(report: &Value) -> [&str; 3] {
    let finding = &report["findings"][0];
    [&finding["id"], &finding["evidence"], &finding["sites"][0]].map(|it| it.as_str().unwrap_or(""))
}

fn native(flags: &[&str], words: &str) -> Value {
    let fixture = RecordFixture::of("idle", NATIVE, flags);
    printed(fixture.record_lines(&format!("-q {words}")).output().unwrap());
    fs::remove_file(fixture.path("idle")).unwrap();
    fixture.report("idle.busway")
}

/// Containers and some distributions refuse perf events.
fn needs_native_samples() {
    let fixture = RecordFixture::of("idle", NATIVE, &[]);
    let is_allowed = plain(fixture.path("idle")).arg("early-allowed").status().unwrap().success();
    test_support::skip_unless(is_allowed, "it needs Linux 5.9, and the right to open perf events");
}

#[test]
fn a_native_thread_gets_its_line_whether_it_runs_or_is_blocked() {
    needs_native_samples();
    let computes = format!("idle.c:{} in decode", line(NATIVE, "// computes"));
    let sleeps = format!("idle.c:{} in fetch > libc.so.6", line(NATIVE, "// sleeps"));
    // Without optimisation, unwinding needs a frame pointer.
    for flags in [&["-g", "-O2"][..], &["-g", "-no-pie"]] {
        for (step, site) in [("compute", &computes), ("sleep", &sleeps), ("thread", &computes)] {
            let report = native(flags, &format!("./idle {step}"));
            let [id, _, found] = first(&report);
            assert!(id == "host-work" && found.starts_with(site), "{flags:?} {step}: {report}");
        }
    }
    assert_eq!(first(&native(&[], "./idle compute"))[2], "idle in decode");
}

#[test]
fn without_stacks_idle_time_is_host_bound() {
    assert_eq!(first(&native(&[], "--no-stacks ./idle sleep"))[0], "host-bound");
}

#[test]
fn sampling_interrupts_no_system_call_and_sends_no_signal() {
    needs_native_samples();
    let report = native(&["-O2"], "./idle block poll");
    assert_eq!(first(&report)[2], "idle in decode", "{report}");
}

#[test]
fn where_perf_events_are_refused_running_time_is_not_given_to_the_line_that_sleeps() {
    needs_native_samples();
    let report = native(&["-O2"], "./idle early-refuse compute compute sleep compute");
    let [unknown, sleeping] = [0, 1].map(|index| &report["findings"][index]);
    assert!(
        unknown["id"] == "host-bound" && unknown["fixes"].to_string().contains("paranoid"),
        "{report}"
    );
    assert!(sleeping["sites"][0].as_str().unwrap().starts_with("idle in fetch"), "{report}");
}

#[test]
fn a_wait_for_another_thread_is_named() {
    needs_native_samples();
    assert!(first(&native(&[], "./idle join"))[1].contains("waited for another thread"));
}

fn python(python: &Path, steps: &str) -> Value {
    let fixture = RecordFixture::new();
    let package = fixture.path("site-packages/torch/utils/data/_utils");
    fs::create_dir_all(&package).unwrap();
    fs::write(package.join("fetch.py"), "def fetch(make):\n    make()\n").unwrap();
    let slow = "import time\nfrom .fetch import fetch\nfetch(lambda: time.sleep(0.4))\n";
    fs::write(package.join("slow.py"), slow).unwrap();
    fs::write(fixture.path("idle.py"), PYTHON).unwrap();
    let mut command = fixture.record("-q");
    command.arg(python).args(["-S", "idle.py"]).args(steps.split(' '));
    printed(command.env("PYTHONPATH", fixture.path("site-packages")).output().unwrap());
    fixture.report("idle.busway")
}

#[test]
fn a_python_thread_gets_its_cause_and_line() {
    let computes = format!("idle.py:{} in add", line(PYTHON, "# computes"));
    let sleeps = format!("idle.py:{} in sleep", line(PYTHON, "# sleeps"));
    for interpreter in pythons() {
        for (step, id, evidence, site) in [
            ("compute", "host-work", "its own code", &*computes),
            ("thread", "host-work", "its own code", &computes),
            ("sleep", "host-work", "its own code", &sleeps),
            ("sleep_beside_collector", "host-work", "its own code", &sleeps),
            ("import_loader", "host-work", "its own code", "in import_loader > <frozen importlib"),
            ("load", "data-loading", "made the next batch", &computes),
            ("collect", "host-work", "collected garbage", "in for_a_while, in gc.collect"),
        ] {
            let report = python(&interpreter, step);
            let found = first(&report);
            let is_right = found[0] == id && found[1].contains(evidence) && found[2].contains(site);
            assert!(is_right, "{interpreter:?} {step}: {found:?}");
        }
    }
}

#[test]
fn frames_and_threads_that_end_under_the_sampler_do_no_harm() {
    for interpreter in pythons() {
        let report = python(&interpreter, "churn sleep sleep sleep");
        assert!(
            first(&report)[2].contains(" in sleep") && report["warnings"][0].is_null(),
            "{report}"
        );
    }
}
