//! Programs that only another toolchain can make, under `busway run`.

use std::{fs, path::PathBuf};

use crate::{
    build_dir::BuildDir,
    common::{busway, plain, printed, run_with_summary, text},
};

const LOADER: &str = include_str!("programs/loader.c");
const LIBRARY: &str = include_str!("programs/library.c");
const INTERRUPTED: &str = include_str!("programs/interrupted.c");
const FAULTS: &str = include_str!("programs/faults.c");
pub const TRAINING: &str = include_str!("programs/training.py");

#[track_caller]
fn assert_taken_over(program: PathBuf, variables: &[(&str, &str)]) -> String {
    let (output, summary) =
        run_with_summary(|run| run.arg(program).envs(variables.iter().copied()));
    let stdout = printed(output);
    assert_eq!(
        (summary.taken_over.uploads.count.0, summary.taken_over.downloads.count.0),
        (1, 1),
        "{summary:#?}"
    );
    stdout
}

#[test]
fn a_directly_linked_program_is_taken_over() {
    let build_dir = BuildDir::new();
    assert_taken_over(build_dir.with_driver(&[]), &[]);
}

#[test]
fn openmp_pinning_the_main_thread_does_not_pin_the_workers() {
    let build_dir = BuildDir::new();
    let stdout =
        assert_taken_over(build_dir.with_driver(&["-fopenmp"]), &[("OMP_PROC_BIND", "true")]);
    assert_eq!(stdout, "cores 1\n");
}

#[test]
fn address_sanitizer_runs_and_still_checks_memcpy() {
    test_support::needs_tool(
        "cc",
        &["-fsanitize=address", "-shared", "-xc", "-", "-o", "/dev/null"],
    );
    let build_dir = BuildDir::new();
    let program = build_dir.with_driver(&["-fsanitize=address"]);
    // CUDA needs the address range that the sanitizer would protect.
    assert_taken_over(program.clone(), &[("ASAN_OPTIONS", "protect_shadow_gap=0:detect_leaks=0")]);
    let mut overflow = busway();
    overflow.env("ASAN_OPTIONS", "protect_shadow_gap=0").arg("run").arg(program).arg("overflow");
    let output = overflow.output().unwrap();
    assert!(text(&output.stderr).contains("heap-buffer-overflow"), "{output:?}");
}

fn assert_runs_as_grandchild(compiler: &str, flags: &[&str]) {
    let build_dir = BuildDir::new();
    let source = "#include <stdio.h>\nint main(void) { return puts(\"ran\") < 0; }";
    let program = build_dir.compile(compiler, "program", source, flags);
    let output = busway().args(["run", "-q", "env"]).arg(program).output().unwrap();
    assert_eq!((text(&output.stderr), printed(output)), (String::new(), "ran\n".to_owned()));
}

#[test]
fn a_static_program_runs_even_as_a_grandchild() {
    assert_runs_as_grandchild("cc", &["-static"]);
}

#[test]
fn a_musl_program_runs_even_as_a_grandchild() {
    test_support::needs_tool("musl-gcc", &["--version"]);
    assert_runs_as_grandchild("musl-gcc", &[]);
}

#[test]
fn another_interposer_is_not_bypassed() {
    let build_dir = BuildDir::new();
    let shim = build_dir.compile("cc", "shim.so", LIBRARY, &["-shared", "-fPIC", "-DINTERPOSE"]);
    let program = build_dir.with_driver(&[]);
    for order in ["$0:$LD_PRELOAD", "$LD_PRELOAD:$0"] {
        let script = format!(r#"LD_PRELOAD={order} "$1""#);
        let output =
            busway().args(["run", "sh", "-c", &script]).args([&shim, &program]).output().unwrap();
        assert_eq!(printed(output), "shim\n", "{order}");
    }
}

#[test]
fn a_shim_that_hooks_dlsym_after_us_is_not_bypassed() {
    let build_dir = BuildDir::new();
    let shim = build_dir.compile("cc", "shim.so", LIBRARY, &["-shared", "-fPIC", "-DHOOK_DLSYM"]);
    let script = r#"LD_PRELOAD=$LD_PRELOAD:$0 exec "$@""#;
    let (output, summary) = run_with_summary(|run| {
        run.args(["sh", "-c", script]).arg(shim).args(build_dir.plugin(&[]))
    });
    assert!(printed(output).contains("shim saw cuMemAlloc_v2"));
    assert_eq!(summary.taken_over.uploads.count.0, 1);
}

#[test]
fn a_plugin_may_name_its_variables_after_the_driver_and_pin_in_its_constructor() {
    let build_dir = BuildDir::new();
    for flags in [&["-O0"][..], &["-O2", "-Wl,-z,now,-z,relro"]] {
        let (output, summary) =
            run_with_summary(|run| run.args(["timeout", "60"]).args(build_dir.plugin(flags)));
        assert_eq!(printed(output), "copied\n");
        assert_eq!(summary.taken_over.uploads.count.0, 1);
    }
}

#[test]
fn with_no_gpu_the_command_still_runs_and_the_user_is_told_once() {
    let build_dir = BuildDir::new();
    let mut command = busway();
    command.env("TEST_DRIVER_GPUS", "0").env("CUDA_VISIBLE_DEVICES", "");
    command
        .args(["run", "sh", "-c", r#""$@"; echo "ended with $?""#, "sh"])
        .args(build_dir.plugin(&[]));
    let output = command.output().unwrap();
    assert_eq!(
        text(&output.stderr).matches("sees no GPU. Check CUDA_VISIBLE_DEVICES").count(),
        1,
        "{output:?}"
    );
    assert_eq!(printed(output), "ended with 1\n");
}

#[test]
fn jumps_and_cancellation_behave_as_without_busway() {
    let build_dir = BuildDir::new();
    let driver = test_support::driver_dir().join("libcuda.so.1");
    let program = build_dir.compile(
        "cc",
        "interrupted",
        INTERRUPTED,
        &[driver.to_str().unwrap(), "-pthread"],
    );
    // The real driver has cancellation points of its own.
    let cancels = (!test_support::on_gpu()).then_some("cancel");
    let (output, summary) = run_with_summary(|run| run.arg(program).args(cancels));
    assert_eq!(printed(output), "survived\n");
    assert!(summary.taken_over.host_copies.count.0 > 0);
}

#[test]
fn a_fault_in_a_large_memcpy_reaches_its_handler_on_the_calling_thread() {
    let build_dir = BuildDir::new();
    let driver = test_support::driver_dir().join("libcuda.so.1");
    for size in ["-DMIB=40", "-DMIB=80"] {
        let program = build_dir.compile("cc", "faults", FAULTS, &[size, driver.to_str().unwrap()]);
        let without = printed(plain(&program).output().unwrap());
        assert_eq!(
            ["Segmentation", "Bus", "no fault"].map(|end| without.matches(end).count()),
            [6, 3, 2]
        );
        let (output, summary) = run_with_summary(|run| run.arg(program));
        assert_eq!(printed(output), without);
        assert_eq!(summary.taken_over.host_copies.count.0, 2);
    }
}

#[test]
fn a_stale_tally_address_never_writes_to_another_file() {
    let build_dir = BuildDir::new();
    let (program, file) = (build_dir.with_driver(&[]), build_dir.0.path().join("other"));
    // The file is made to look like the tally in all but its name.
    let script = r#"truncate -r "${BUSWAY_TALLY%:*}" "$1"; exec 7<>"$1"
                    BUSWAY_TALLY=/proc/$$/fd/7:${BUSWAY_TALLY#*:} "$0""#;
    let (output, summary) =
        run_with_summary(|run| run.args(["sh", "-c", script]).args([&program, &file]));
    printed(output);
    let content = fs::read(file).unwrap();
    assert!(!content.is_empty() && content.iter().all(|&byte| byte == 0));
    assert_eq!(summary.cuda_processes.0, 0);
}

#[test]
fn the_loader_behaves_as_without_busway() {
    let build_dir = BuildDir::new();
    let [linked, plugin] = ["linked.so", "plugin.so"].map(|name| {
        let name_flag = format!("-DNAME={}", name.trim_end_matches(".so"));
        build_dir.compile("cc", name, LIBRARY, &["-shared", "-fPIC", "-Wl,-z,now", &name_flag])
    });
    let program = build_dir.compile(
        "cc",
        "loader",
        LOADER,
        &["-Wl,--no-as-needed", linked.to_str().unwrap()],
    );
    let expected = "\
        memmove before constructors: aabcd bcddd xxxdd\n\
        a plugin finds its own symbol: 1\n\
        RTLD_NEXT goes past its caller: 1\n\
        a driver seems loaded: 0 0, with an error: 1\n\
        threads: 1, libgcc_s loaded: 0\n";
    assert_eq!(printed(plain(&program).arg(&plugin).output().unwrap()), expected);
    assert_eq!(printed(busway().arg("run").args([program, plugin]).output().unwrap()), expected);
}

#[test]
fn pytorch_training_gives_identical_losses() {
    test_support::needs_gpu();
    let build_dir = BuildDir::new();
    let script = build_dir.0.path().join("training.py");
    fs::write(&script, TRAINING).unwrap();
    // Under busway first, so that the compiler runs there too. The second run reuses its kernels.
    let cache = ("TORCHINDUCTOR_CACHE_DIR", build_dir.0.path());
    let (output, summary) =
        run_with_summary(|run| run.arg("python3").arg(&script).env(cache.0, cache.1));
    let losses = printed(output);
    assert_eq!(losses.lines().count(), 4 * 12);
    assert_eq!(
        losses,
        printed(plain("python3").arg(&script).env(cache.0, cache.1).output().unwrap())
    );
    assert!(
        summary.taken_over.uploads.count.0 >= 36 && summary.taken_over.downloads.count.0 >= 48,
        "{summary:#?}"
    );
}
