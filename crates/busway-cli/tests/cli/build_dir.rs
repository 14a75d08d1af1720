//! Builds C programs in a temporary folder.

use std::{fs, path::PathBuf, process::Command};

use tempfile::TempDir;

use crate::common::printed;

const DIRECT: &str = include_str!("programs/direct.c");
const PLUGIN: &str = include_str!("programs/plugin.c");

pub struct BuildDir(pub TempDir);

impl BuildDir {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn compile(&self, compiler: &str, name: &str, source: &str, flags: &[&str]) -> PathBuf {
        let (program, file) = (self.0.path().join(name), self.0.path().join(format!("{name}.c")));
        fs::write(&file, source).unwrap();
        printed(
            Command::new(compiler)
                .args(["-fno-builtin", "-o"])
                .arg(&program)
                .arg(file)
                .args(flags)
                .output()
                .unwrap(),
        );
        program
    }

    /// A program that loads a plugin, and the plugin.
    pub fn plugin(&self, flags: &[&str]) -> [PathBuf; 2] {
        let host = r#"#include <dlfcn.h>
            int main(int n, char **v) { return ((int (*)())dlsym(dlopen(v[1], RTLD_NOW), "upload"))(); }"#;
        let plugin =
            self.compile("cc", "plugin.so", PLUGIN, &[&["-shared", "-fPIC"], flags].concat());
        [self.compile("cc", "host", host, &[]), plugin]
    }

    /// Links against the test driver, whose soname leads to the real one on a GPU.
    pub fn with_driver(&self, flags: &[&str]) -> PathBuf {
        let driver = test_support::driver_dir().join("libcuda.so.1");
        self.compile("cc", "direct", DIRECT, &[&[driver.to_str().unwrap()], flags].concat())
    }
}
