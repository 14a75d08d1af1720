//! Idle time in a recording gets the stack that the host was running.

use std::{fs, path::Path};

use serde_json::Value;

use crate::{
    common::printed,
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

fn native(flags: &[&str], words: &str) -> (String, Value) {
    let fixture = RecordFixture::of("idle", NATIVE, flags);
    let stdout = printed(fixture.record_lines(&format!("-q {words}")).output().unwrap());
    fs::remove_file(fixture.path("idle")).unwrap();
    (stdout, fixture.report("idle.busway"))
}

fn needs_native_samples() {
    let state = fs::read_to_string("/proc/thread-self/syscall");
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let version = Vec::from_iter(release.split('.').map_while(|part| part.parse::<u32>().ok()));
    test_support::skip_unless(state.is_ok() && version >= vec![5, 9], "it needs Linux 5.9");
}

#[test]
fn a_native_thread_gets_its_line_whether_it_runs_or_is_blocked() {
    needs_native_samples();
    let computes = format!("idle.c:{} in decode", line(NATIVE, "// computes"));
    let sleeps = format!("idle.c:{} in fetch > libc.so.6", line(NATIVE, "// sleeps"));
    // Without optimisation, unwinding needs a frame pointer.
    for flags in [&["-g", "-O2"][..], &["-g", "-no-pie"]] {
        for (step, site) in [("compute", &computes), ("sleep", &sleeps), ("thread", &computes)] {
            let (_, report) = native(flags, &format!("./idle {step}"));
            let [id, _, found] = first(&report);
            assert!(id == "host-work" && found.starts_with(site), "{flags:?} {step}: {report}");
        }
    }
    assert_eq!(first(&native(&[], "./idle compute").1)[2], "idle in decode");
}

#[test]
fn without_stacks_idle_time_is_host_bound() {
    assert_eq!(first(&native(&[], "--no-stacks ./idle sleep").1)[0], "host-bound");
}

#[test]
fn sampling_interrupts_no_system_call_and_sends_no_signal_that_the_program_could_see() {
    needs_native_samples();
    assert_eq!(first(&native(&[], "./idle poll").1)[0], "host-work");
    for steps in ["early-handle", "early-block", "compute sleep handle", "compute sleep block"] {
        let (stdout, _) = native(&[], &format!("./idle {steps} compute count"));
        assert_eq!(stdout, "0\n", "{steps}");
    }
}

fn python(python: &Path, steps: &str) -> Value {
    let fixture = RecordFixture::new();
    let package = fixture.path("site-packages/torch/utils/data/_utils");
    fs::create_dir_all(&package).unwrap();
    fs::write(package.join("fetch.py"), "def fetch(make):\n    make()\n").unwrap();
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
