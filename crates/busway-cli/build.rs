//! Builds the preloaded library, which the command embeds because `cargo install` delivers only
//! executables.
//!
//! Cargo cannot depend on a cdylib. So this writes a one-crate workspace that wraps `busway-inject`,
//! pointed at the very sources that the outer build uses, and builds it in release mode.

use std::{env, fs, path::PathBuf, process::Command};

use twox_hash::XxHash64;

const CRATES: [&str; 3] = ["busway-inject", "busway", "busway-cuda"];

/// The unwinder is linked in: needing the system's `libgcc_s` would load it ahead of a newer one
/// that the program brings, as conda's do.
const SOURCE: &str = r#"
extern crate busway_inject;

#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {}
"#;

fn main() {
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let out = PathBuf::from(variable("OUT_DIR"));
    let target = variable("TARGET");

    let paths = CRATES.map(|name| {
        let dir = variable(&format!("DEP_{}_DIR", name.to_uppercase().replace('-', "_")));
        println!("cargo::rerun-if-changed={dir}/src\ncargo::rerun-if-changed={dir}/Cargo.toml");
        format!("{name} = {{ path = {dir:?} }}")
    });
    let manifest = format!(
        r#"
        workspace = {{}}
        package = {{ name = "preload", edition = "2024", rust-version = "{}" }}
        lib = {{ path = "lib.rs", crate-type = ["cdylib"] }}
        profile.release = {{ lto = true, codegen-units = 1, strip = true }}
        [dependencies]
        {}
        [patch.crates-io]
        {}
        "#,
        variable("CARGO_PKG_RUST_VERSION"),
        paths[0],
        paths[1..].join("\n"),
    );
    let workspace = out.join("preload");
    fs::create_dir_all(&workspace).expect("OUT_DIR is writable");
    fs::write(workspace.join("Cargo.toml"), manifest).expect("OUT_DIR is writable");
    fs::write(workspace.join("lib.rs"), SOURCE).expect("OUT_DIR is writable");

    let mut cargo = Command::new(variable("CARGO"));
    // Offline, since the outer build has fetched everything.
    cargo.args(["build", "--release", "--offline", "--target", &target, "--target-dir", "target"]);
    // The outer build's flags (a sanitizer, coverage, `panic=abort`) must not enter other programs.
    cargo.env(
        "CARGO_ENCODED_RUSTFLAGS",
        "--cfg=busway_preload\x1f-Clink-arg=-Wl,-z,initfirst,-z,nodelete",
    );
    cargo.env("CARGO_PROFILE_RELEASE_PANIC", "unwind").env_remove("RUSTC_WORKSPACE_WRAPPER");
    // A shared build folder would be locked by the outer build.
    cargo.env("CARGO_BUILD_BUILD_DIR", workspace.join("target"));
    let status = cargo.current_dir(&workspace).status().expect("cargo starts");
    assert!(status.success(), "the preloaded library did not build");

    let library = workspace.join(format!("target/{target}/release/libpreload.so"));
    let hash = XxHash64::oneshot(0, &fs::read(&library).expect("cargo built it"));
    println!("cargo::rustc-env=PRELOAD_PATH={}", library.display());
    println!("cargo::rustc-env=PRELOAD_HASH={hash:016x}");
}
