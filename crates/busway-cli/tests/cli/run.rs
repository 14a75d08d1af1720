//! `busway run`: streams, statuses, the environment, the summary and its errors.

use std::{
    ffi::OsStr,
    fs,
    io::Write,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    process::{Command, Output, Stdio},
};

use crate::common::{busway, printed, text};

const IS_LOADED: &str = "grep -q libbusway /proc/self/maps";

fn shell(script: &str) -> Command {
    let mut command = busway();
    command.args(["run", "--", "sh", "-c", script]);
    command
}

#[track_caller]
fn assert_fails(output: Output, status: i32, message: &str) {
    let stderr = text(&output.stderr);
    assert!(
        output.status.code() == Some(status) && stderr.contains(message),
        "{}: {stderr}",
        output.status
    );
}

#[test]
fn stdin_and_stdout_belong_to_the_command() {
    let mut child = shell("cat")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"\xff\0bytes").unwrap();
    assert_eq!(child.wait_with_output().unwrap().stdout, b"\xff\0bytes");
}

#[test]
fn arguments_arrive_untouched() {
    let odd = OsStr::from_bytes(b"a b\xff");
    let output = busway()
        .args(["run", "printf", "%s|", "--quiet", "--", "-o", "$HOME", ""])
        .arg(odd)
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"--quiet|--|-o|$HOME||a b\xff|");
}

#[test]
fn the_status_is_the_commands() {
    assert_eq!(shell("exit 42").output().unwrap().status.code(), Some(42));
    assert_eq!(shell("kill -SEGV $$").output().unwrap().status.code(), Some(128 + 11));
}

#[test]
fn the_library_follows_child_processes() {
    printed(shell(&format!("cd / && env sh -c '{IS_LOADED}'")).output().unwrap());
}

#[test]
fn existing_settings_are_kept_and_nesting_loads_one_library() {
    let inner = busway().get_program().to_owned();
    let mut nested = busway();
    nested.env("LD_PRELOAD", "libm.so.6 libdl.so.2").args(["run", "--"]).arg(inner).args([
        "run",
        "printenv",
        "LD_PRELOAD",
    ]);
    let preload = printed(nested.output().unwrap());
    assert!(
        preload.starts_with("libm.so.6:libdl.so.2:/") && preload.matches("libbusway").count() == 1,
        "{preload}"
    );

    let options = printed(
        shell("echo $ASAN_OPTIONS").env("ASAN_OPTIONS", "detect_leaks=0").output().unwrap(),
    );
    assert_eq!(options, "verify_asan_link_order=0:detect_leaks=0\n");
}

#[test]
fn a_command_without_cuda_is_told_so_unless_quiet() {
    assert_fails(shell("exit 5").output().unwrap(), 5, "the command never used CUDA");
    assert_eq!(text(&busway().args(["run", "--quiet", "true"]).output().unwrap().stderr), "");
}

#[test]
fn json_goes_to_stderr_alone() {
    let output = busway()
        .args(["run", "--format", "json", "echo", "hi"])
        .env("TEST_DRIVER_GPUS", "0")
        .output()
        .unwrap();
    let summary: serde_json::Value = serde_json::from_slice(&output.stderr).unwrap();
    assert_eq!(
        (&summary["schema"], &summary["taken_over"]["uploads"]["dur_ns"]),
        (&1.into(), &0.into())
    );
    assert_eq!(output.stdout, b"hi\n");
}

#[test]
fn a_command_that_cannot_start_is_explained() {
    let dir = tempfile::tempdir().unwrap();
    let run =
        |command: &str| busway().current_dir(&dir).args(["run", "--", command]).output().unwrap();
    fs::write(dir.path().join("train.py"), "#!/bin/sh\r\n").unwrap();
    assert_fails(run("no-such-\u{1b}program"), 127, r#"cannot run "no-such-\u{1b}program""#);
    assert_fails(run("python train.py"), 127, "separate words");
    assert_fails(run("CUDA_VISIBLE_DEVICES=0"), 127, "Set variables before");
    assert_fails(run("./train.py"), 126, "chmod +x");
    fs::set_permissions(dir.path().join("train.py"), fs::Permissions::from_mode(0o755)).unwrap();
    assert_fails(run("./train.py"), 127, "line endings");
    assert_fails(busway().arg("run").output().unwrap(), 2, "Usage");
}

#[test]
fn a_bad_output_file_is_refused_before_the_command_runs() {
    for (file, message) in
        [("/no/such/folder/summary.json", "writable folder"), ("summary.html", ".txt, .json")]
    {
        let output = busway().args(["run", "-o", file, "echo", "ran"]).output().unwrap();
        assert_eq!(output.stdout, b"");
        assert_fails(output, 2, message);
    }
}

#[test]
fn an_unusable_home_falls_back_to_a_private_temporary_folder() {
    let dir = tempfile::tempdir().unwrap();
    let run = |home: &OsStr| {
        shell(IS_LOADED)
            .env_remove("XDG_CACHE_HOME")
            .env("HOME", home)
            .env("TMPDIR", dir.path())
            .output()
            .unwrap()
    };
    // Not even root can write there.
    printed(run("/proc/read-only".as_ref()));
    printed(run(dir.path().join("First Last").as_os_str()));

    let cache = fs::read_dir(&dir).unwrap().next().unwrap().unwrap().path();
    assert_eq!(cache.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    fs::set_permissions(&cache, fs::Permissions::from_mode(0o777)).unwrap();
    let output = run("/proc/read-only".as_ref());
    assert!(text(&output.stderr).contains("other users can write to"));
    assert_fails(
        output,
        1,
        "Set XDG_CACHE_HOME to a writable folder. Running the command without busway",
    );
}

#[test]
fn a_damaged_cache_is_repaired() {
    let dir = tempfile::tempdir().unwrap();
    let json = printed(
        busway()
            .env("XDG_CACHE_HOME", dir.path())
            .args(["env", "--format", "json"])
            .output()
            .unwrap(),
    );
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    fs::write(json["library"].as_str().unwrap(), "truncated").unwrap();
    printed(shell(IS_LOADED).env("XDG_CACHE_HOME", dir.path()).output().unwrap());
}
