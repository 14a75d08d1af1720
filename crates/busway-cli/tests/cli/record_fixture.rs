//! Builds a C program in a temporary folder, records it, and reads the report.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use crate::{
    build_dir::BuildDir,
    common::{busway, busway_with, json},
};

pub const STEPS: &str = include_str!("programs/steps.c");

/// A folder that holds a C program, which is `steps` unless another is named.
pub struct RecordFixture(BuildDir);

impl RecordFixture {
    pub fn new() -> Self {
        Self::built_with(&["-g", "-O2"])
    }

    pub fn built_with(flags: &[&str]) -> Self {
        Self::of("steps", STEPS, flags)
    }

    pub fn of(name: &str, source: &str, flags: &[&str]) -> Self {
        let (build_dir, driver) =
            (BuildDir::new(), test_support::driver_dir().join("libcuda.so.1"));
        let linked = [driver.to_str().unwrap(), "-pthread"];
        build_dir.compile("cc", name, source, &[&linked, flags].concat());
        Self(build_dir)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.0.path().join(name)
    }

    pub fn record(&self, words: &str) -> Command {
        let mut command = busway_with(&format!("record {words}"));
        command.current_dir(self.path(""));
        command
    }

    /// Copies the test driver to the real driver's name, by which the recorder tells its frames
    /// from the program's.
    pub fn record_lines(&self, words: &str) -> Command {
        let mut command = self.record(words);
        if !test_support::on_gpu() {
            let driver = self.path("libcuda.so.1");
            if !driver.exists() {
                fs::copy(test_support::driver_dir().join("libcuda.so.1"), driver).unwrap();
            }
            command.env("LD_LIBRARY_PATH", self.path("")).env("BUSWAY_CUPTI", "libcuda.so.1");
        }
        command
    }

    pub fn report(&self, name: &str) -> Value {
        report_on(&self.path(name))
    }

    pub fn recordings(&self) -> Vec<String> {
        let names = fs::read_dir(self.path("")).unwrap().map(|entry| entry.unwrap().file_name());
        let names = names.map(|name| name.into_string().unwrap());
        let mut names: Vec<_> = names.filter(|name| name.contains(".busway")).collect();
        names.sort();
        names
    }
}

/// `python3`, and any that `BUSWAY_TEST_PYTHONS` lists.
pub fn pythons() -> Vec<PathBuf> {
    let listed = env::var_os("BUSWAY_TEST_PYTHONS").unwrap_or(OsString::from("python3"));
    env::split_paths(&listed).collect()
}

fn report_on(file: &Path) -> Value {
    json(busway().arg("report").arg(file))
}

/// The count of a report's pageable uploads on its first GPU.
pub fn uploads(report: &Value) -> u64 {
    report["devices"][0]["copies"]["HtoD/pageable"]["count"].as_u64().unwrap_or(0)
}
