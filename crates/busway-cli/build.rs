//! Builds the libraries that go into other programs, which the command embeds because `cargo install`
//! delivers only executables.
//!
//! Cargo cannot depend on a cdylib. So this writes a workspace with a wrapper for each library,
//! pointed at the very sources that the outer build uses, and builds it in release mode.

use std::{env, fs, hash::Hasher, path::PathBuf, process::Command};

use twox_hash::XxHash64;

/// Each wrapper, and the crate that it wraps.
const LIBRARIES: [(&str, &str); 2] = [("preload", "busway-inject"), ("recorder", "busway-record")];
const BENEATH: [&str; 5] =
    ["busway", "busway-cuda", "busway-data", "busway-host", "busway-tensors"];

/// Set this to get the release build's libraries in a debug build too.
const AS_SHIPPED: &str = "BUSWAY_TEST_RELEASE_LIBRARIES";

/// The unwinder is linked in: needing the system's `libgcc_s` would load it ahead of a newer one
/// that the program brings, as conda's do.
const SOURCE: &str = r#"
extern crate wrapped;

#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {}
"#;

fn main() {
    // Cargo.toml decides on which targets the GPU crates are dependencies.
    println!("cargo::rustc-check-cfg=cfg(gpu)\ncargo::rerun-if-changed=build.rs");
    if env::var_os("DEP_BUSWAY_INJECT_DIR").is_none() {
        return;
    }
    println!("cargo::rustc-cfg=gpu");

    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let out = PathBuf::from(variable("OUT_DIR"));
    let target = variable("TARGET");

    let path_of = |name: &str| {
        let dir = variable(&format!("DEP_{}_DIR", name.to_uppercase().replace('-', "_")));
        println!("cargo::rerun-if-changed={dir}/src\ncargo::rerun-if-changed={dir}/Cargo.toml");
        format!("path = {dir:?}")
    };
    let workspace = out.join("injected");
    let write = |folder: &str, name: &str, text: &str| {
        fs::create_dir_all(workspace.join(folder)).expect("OUT_DIR is writable");
        fs::write(workspace.join(folder).join(name), text).expect("OUT_DIR is writable");
    };
    let manifest = format!(
        r#"
        workspace = {{ members = {:?}, resolver = "3" }}
        profile.release = {{ lto = true, codegen-units = 1, strip = true }}
        [patch.crates-io]
        {}
        "#,
        LIBRARIES.map(|library| library.0),
        BENEATH.map(|name| format!("{name} = {{ {} }}", path_of(name))).join("\n"),
    );
    write("", "Cargo.toml", &manifest);
    for (name, wrapped) in LIBRARIES {
        let manifest = format!(
            r#"
            package = {{ name = "{name}", edition = "2024", rust-version = "{}" }}
            lib = {{ path = "lib.rs", crate-type = ["cdylib"] }}
            dependencies.wrapped = {{ package = "{wrapped}", {} }}
            "#,
            variable("CARGO_PKG_RUST_VERSION"),
            path_of(wrapped),
        );
        write(name, "Cargo.toml", &manifest);
        write(name, "lib.rs", SOURCE);
    }

    let mut cargo = Command::new(variable("CARGO"));
    // Offline, since the outer build has fetched everything.
    cargo.args(["build", "--release", "--offline", "--target", &target, "--target-dir", "target"]);
    // The outer build's flags (a sanitizer, coverage, `panic=abort`) must not enter other programs.
    cargo.env(
        "CARGO_ENCODED_RUSTFLAGS",
        "--cfg=busway_preload\x1f-Clink-arg=-Wl,-z,initfirst,-z,nodelete",
    );
    cargo.env("CARGO_PROFILE_RELEASE_PANIC", "unwind").env_remove("RUSTC_WORKSPACE_WRAPPER");
    // Link-time optimisation would take most of a test build's time.
    println!("cargo::rerun-if-env-changed={AS_SHIPPED}");
    if variable("PROFILE") == "debug" && env::var_os(AS_SHIPPED).is_none() {
        cargo
            .envs([("CARGO_PROFILE_RELEASE_LTO", "off"), ("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1")]);
    }
    // A shared build folder would be locked by the outer build.
    cargo.env("CARGO_BUILD_BUILD_DIR", workspace.join("target"));
    let status = cargo.current_dir(&workspace).status().expect("cargo starts");
    assert!(status.success(), "the injected libraries did not build");

    let mut hash = XxHash64::default();
    for (name, _) in LIBRARIES {
        let library = workspace.join(format!("target/{target}/release/lib{name}.so"));
        hash.write(&fs::read(&library).expect("cargo built it"));
        println!("cargo::rustc-env={}_PATH={}", name.to_uppercase(), library.display());
    }
    println!("cargo::rustc-env=PRELOAD_HASH={:016x}", hash.finish());
}
