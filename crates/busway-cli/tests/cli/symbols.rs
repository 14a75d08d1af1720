//! Under `busway run` every symbol is what it is without, and linked programs are still sped up.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

use crate::{
    build_dir::BuildDir,
    common::{plain, printed, run_with_summary},
};

const SYMBOLS: &str = include_str!("programs/symbols.c");
const DIRECT: &str = include_str!("programs/direct.c");
const SHARED: [&str; 2] = ["-shared", "-fPIC"];

fn driver() -> String {
    name(&test_support::driver_dir().join("libcuda.so.1")).to_owned()
}

fn name(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn library(build_dir: &BuildDir, file: &str, flags: &[&str]) -> PathBuf {
    build_dir.compile("cc", file, SYMBOLS, &[&SHARED, flags].concat())
}

/// A library that has the driver's name and only two of its functions.
fn old_driver(build_dir: &BuildDir, folder: &str, result: u32) -> PathBuf {
    fs::create_dir(build_dir.0.path().join(folder)).unwrap();
    let flags = ["-DOLD_DRIVER", &format!("-DRESULT={result}"), "-Wl,-soname,libcuda.so.1"];
    library(build_dir, &format!("{folder}/libcuda.so.1"), &flags)
}

/// What the command prints, both with busway and without, and how many uploads busway made.
#[track_caller]
fn same_either_way(command: &[impl AsRef<OsStr>]) -> (String, u64) {
    let without = printed(plain(&command[0]).args(&command[1..]).output().unwrap());
    let (output, summary) = run_with_summary(|run| run.arg("--").args(command));
    assert_eq!(printed(output), without, "with busway (left) and without (right)");
    (without, summary.taken_over.uploads.count.0)
}

#[test]
fn a_variable_with_a_drivers_name_is_the_librarys_own() {
    let build_dir = BuildDir::new();
    let helper = library(&build_dir, "helper.so", &["-DHELPER"]);
    let host = build_dir.compile("cc", "host", SYMBOLS, &["-DHOST"]);
    for binding in ["-Wl,-z,lazy", "-Wl,-z,now,-z,relro"] {
        let pointers = library(&build_dir, "pointers.so", &["-DPOINTERS", name(&helper), binding]);
        let linked = build_dir.compile("cc", "linked", SYMBOLS, &[name(&pointers)]);
        let expected = ("set at first: 0 0\nthe name finds the variable: 1\n".to_owned(), 1);
        assert_eq!(same_either_way(&[linked]), expected);
        assert_eq!(same_either_way(&[&host, &pointers]), expected);
    }
}

#[test]
fn a_weak_reference_or_dlsym_finds_only_what_the_driver_has() {
    let build_dir = BuildDir::new();
    let weak = library(&build_dir, "weak.so", &["-DWEAK"]);
    let alone = build_dir.compile("cc", "alone", SYMBOLS, &[name(&weak)]);
    assert_eq!(
        same_either_way(&[alone]).0,
        format!("weak: 0 0\n{}", "dlsym: 0 0, errors: 1 1\n".repeat(3))
    );

    let old = old_driver(&build_dir, "old", 5);
    let flags = [name(&weak), "-Wl,--no-as-needed", name(&old)];
    let linked = build_dir.compile("cc", "linked", SYMBOLS, &flags);
    let path = format!("LD_LIBRARY_PATH={}", old.parent().unwrap().display());
    assert_eq!(
        same_either_way(&["env", &path, name(&linked)]).0,
        format!("weak: 1 0\n{}result: 5\n", "dlsym: 1 0, errors: 0 1\n".repeat(3))
    );
}

#[test]
fn a_call_that_the_loader_would_bind_elsewhere_goes_there() {
    let build_dir = BuildDir::new();
    let own = library(&build_dir, "own.so", &["-DOWN_DEFINITION"]);
    let host = build_dir.compile("cc", "host", SYMBOLS, &["-DHOST"]);
    for binding in ["-Wl,-z,lazy", "-Wl,-z,now"] {
        let flags = ["-DLAZY", binding, "-Wl,--no-as-needed", name(&own), &driver()];
        let plugin = library(&build_dir, "plugin.so", &flags);
        assert_eq!(same_either_way(&[&host, &plugin]).0, "result: 77\n");
    }
    let lazy = library(&build_dir, "lazy.so", &["-DLAZY", "-Wl,-z,lazy", &driver()]);
    assert_eq!(same_either_way(&[&host, &lazy, &own]).0, "result: 77\n");
}

#[test]
fn a_child_that_is_forked_during_a_look_up_can_use_the_loader() {
    let build_dir = BuildDir::new();
    same_either_way(&[build_dir.compile("cc", "forks", SYMBOLS, &["-DFORKS", "-pthread"])]);
}

#[test]
fn a_function_has_one_address_which_lies_in_the_driver() {
    let build_dir = BuildDir::new();
    let plugin = library(&build_dir, "plugin.so", &["-DADDRESSES", &driver()]);
    let host = build_dir.compile("cc", "host", SYMBOLS, &["-DHOST"]);
    let linked = build_dir.compile("cc", "linked", SYMBOLS, &[name(&plugin), &driver()]);
    let deep = build_dir.compile("cc", "deep", SYMBOLS, &["-DHOST", "-DHOST_FLAGS=RTLD_DEEPBIND"]);
    let source = format!("{SYMBOLS}\nint main(void) {{ return report(); }}");
    let fixed = build_dir.compile(
        "cc",
        "fixed",
        &source,
        &["-DADDRESSES", "-fno-pie", "-no-pie", &driver()],
    );
    assert!(same_either_way(&[fixed]).0.starts_with("equal: 0 0 1"));
    for command in [&[&host, &plugin][..], &[&deep, &plugin], &[&linked]] {
        assert_eq!(same_either_way(command).0, "equal: 1 1 1\ndladdr: libcuda.so cuInit\n");
    }
}

#[test]
fn one_driver_can_be_unloaded_for_another() {
    let build_dir = BuildDir::new();
    let program = build_dir.compile("cc", "reload", SYMBOLS, &["-DRELOAD"]);
    let command =
        [program, old_driver(&build_dir, "first", 1), old_driver(&build_dir, "second", 2)];
    assert_eq!(same_either_way(&command).0, "100 1, still loaded: 0\n100 2, still loaded: 0\n");
}

#[test]
fn an_executable_is_sped_up_however_it_is_linked() {
    let build_dir = BuildDir::new();
    for flags in [
        &["-Wl,-z,lazy,-z,relro"][..],
        &["-Wl,-z,now,-z,relro"],
        &["-Wl,-z,norelro,--hash-style=sysv"],
        &["-fno-plt"],
        &["-fno-pie", "-no-pie"],
        &["-pg"],
    ] {
        let program = build_dir.with_driver(flags);
        let in_folder = ["env", "-C", name(build_dir.0.path()), name(&program)];
        assert_eq!(same_either_way(&in_folder).1, 1, "{flags:?}");
    }
}

#[test]
fn a_linked_library_is_sped_up_from_its_constructor_on() {
    let build_dir = BuildDir::new();
    // The test driver's streams cannot start inside `dlopen`, so the constructor only pins and fills.
    let source = format!(
        "#define main round_trip\n{DIRECT}\n#undef main
        __attribute__((constructor)) static void start(void) {{
            void *context, *pinned;
            if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
                cuMemHostAlloc(&pinned, 8 << 20, 0)) exit(1);
            memcpy(pinned, calloc(8, 1 << 20), 8 << 20);
        }}
        int report(void) {{ return round_trip(1, 0); }}"
    );
    let sped_up = |command: &[&PathBuf]| {
        let (output, summary) = run_with_summary(|run| run.args(["timeout", "60"]).args(command));
        printed(output);
        [summary.taken_over.host_copies.count.0, summary.taken_over.uploads.count.0]
    };
    let build =
        |flags: &[&str]| build_dir.compile("cc", "lib.so", &source, &[&SHARED, flags].concat());
    let host = build_dir.compile("cc", "host", SYMBOLS, &["-DHOST"]);
    for flags in ["-Wl,-z,lazy", "-Wl,-z,now,-z,relro", "-fno-plt"] {
        assert_eq!(sped_up(&[&host, &build(&[flags, &driver()])]), [1, 1], "{flags}");
    }
    let no_init = build(&["-nostartfiles", &driver()]);
    assert_eq!(
        sped_up(&[&build_dir.compile("cc", "linked", SYMBOLS, &[name(&no_init), &driver()])]),
        [1, 1]
    );
    // This library leaves it to the executable to bring the driver.
    let underlinked = build(&["-Wl,-z,lazy"]);
    let flags = [name(&underlinked), "-Wl,--no-as-needed", &driver()];
    assert_eq!(sped_up(&[&build_dir.compile("cc", "linked", SYMBOLS, &flags)]), [1, 1]);
}
