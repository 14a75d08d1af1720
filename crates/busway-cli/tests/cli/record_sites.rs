//! Each copy gets the user's own line.

use std::{collections::BTreeMap, fs};

use crate::{
    common::{printed, text},
    record_fixture::{RecordFixture, STEPS, pythons},
};

const LINES: &str = include_str!("programs/lines.py");

/// The size and site of each copy, in order.
fn sites(fixture: &RecordFixture, recording: &str) -> Vec<(u64, String)> {
    let trace = busway_import::trace::read(&fixture.path(recording)).unwrap().remove(0);
    let site = |site: Option<_>| site.map_or("none", |site| trace.name(site)).to_owned();
    let copies = trace.activities.iter();
    copies.filter_map(|copy| Some((copy.copy()?.bytes?, site(copy.site)))).collect()
}

fn native_sites(flags: &[&str], options: &str) -> Vec<String> {
    let fixture = RecordFixture::built_with(flags);
    printed(fixture.record_lines(&format!("{options} ./steps up down up")).output().unwrap());
    // The lines are in the recording, and need the program no more.
    fs::remove_file(fixture.path("steps")).unwrap();
    sites(&fixture, "steps.busway").into_iter().map(|site| site.1).collect()
}

#[test]
fn native_code_gets_its_line_or_function_or_address() {
    let line = |mark| 1 + STEPS.lines().position(|line| line.ends_with(mark)).unwrap();
    let up = format!("steps.c:{} in upload", line("// uploads"));
    let down = format!("steps.c:{} in take", line("// downloads"));
    for (flags, options) in [(&["-g", "-O2"], "-q"), (&["-g", "-no-pie"], "--accelerate")] {
        assert_eq!(native_sites(flags, options), [&*up, &down, &up]);
    }
    assert!(native_sites(&[], "-q")[0].ends_with(" in upload"));
    assert!(native_sites(&["-s"], "-q")[0].starts_with("steps+0x"));
}

fn python_fixture() -> RecordFixture {
    let fixture = RecordFixture::new();
    fs::create_dir(fixture.path("site-packages")).unwrap();
    let package = "def send(copy, *arguments):\n    copy(*arguments)\n";
    fs::write(fixture.path("site-packages/package.py"), package).unwrap();
    fs::write(fixture.path("lines.py"), LINES).unwrap();
    fixture
}

#[test]
fn python_code_gets_the_line_that_python_itself_gives() {
    for python in pythons() {
        let fixture = python_fixture();
        let mut command = fixture.record("-q");
        command.arg(&python).arg("lines.py").env("PYTHONUTF8", "1");
        let output = command.env("PYTHONPATH", fixture.path("site-packages")).output().unwrap();
        let (stdout, found) = (printed(output), sites(&fixture, "lines.busway"));
        let lines = stdout.lines().map(|line| line.split_once(' ').unwrap());
        let expected: BTreeMap<_, _> =
            lines.map(|(size, site)| (size.parse().unwrap(), site.to_owned())).collect();
        assert_eq!(expected.len(), 405);
        assert_eq!(BTreeMap::from_iter(found), expected, "{python:?}");
    }
}

#[test]
fn ctrl_c_in_python_loses_nothing() {
    let fixture = python_fixture();
    let mut command = fixture.record("python3 lines.py interrupt");
    let output = command.env("PYTHONPATH", fixture.path("site-packages")).output().unwrap();
    assert_eq!(output.status.code(), Some(130), "{}", text(&output.stderr));
    assert_eq!(sites(&fixture, "lines.busway").len(), 405);
}
