//! `busway env`.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::common::{busway, plain, printed, text};

#[test]
fn the_shell_lines_load_the_library_after_existing_ones() {
    let dir = tempfile::tempdir().unwrap();
    let script = r#"eval "$("$0" env --install "$1")"; echo "$LD_PRELOAD"; grep -q libbusway /proc/self/maps"#;
    let folder = dir.path().join("it's`a`\"folder\";(é)");
    let mut shell = plain("sh");
    shell
        .env("LD_PRELOAD", "libm.so.6")
        .args(["-c", script])
        .arg(busway().get_program())
        .arg(&folder);
    assert_eq!(
        printed(shell.output().unwrap()),
        format!("libm.so.6:{}/libbusway-$PLATFORM.so\n", folder.display())
    );
}

#[test]
fn each_place_gets_its_own_quoting() {
    let dir = tempfile::tempdir().unwrap();
    let lines = |place| {
        printed(
            busway()
                .current_dir(&dir)
                .args(["env", "--install", "5%\"", "--for", place])
                .output()
                .unwrap(),
        )
    };
    let root = dir.path().canonicalize().unwrap().display().to_string();
    let docker = format!(
        r#"ENV LD_PRELOAD="${{LD_PRELOAD:+$LD_PRELOAD:}}{root}/5%\"/libbusway-\$PLATFORM.so""#
    );
    assert_eq!(lines("Dockerfile").lines().last().unwrap(), docker);
    assert!(lines("systemd").starts_with("[Service]\n"));
    let systemd = format!(r#"Environment="LD_PRELOAD={root}/5%%\"/libbusway-$PLATFORM.so""#);
    assert_eq!(lines("systemd").lines().last().unwrap(), systemd);
    let kernel: serde_json::Value =
        serde_json::from_str(&format!("{{{}}}", lines("jupyter"))).unwrap();
    assert_eq!(kernel["env"]["LD_PRELOAD"], format!("{root}/5%\"/libbusway-$$PLATFORM.so"));
}

#[test]
fn an_installed_library_is_readable_by_all_whatever_the_umask() {
    let dir = tempfile::tempdir().unwrap();
    fs::set_permissions(&dir, fs::Permissions::from_mode(0o700)).unwrap();
    let script = r#"umask 077; "$0" env --install "$1/opt/busway""#;
    let output = plain("sh")
        .args(["-c", script])
        .arg(busway().get_program())
        .arg(dir.path())
        .output()
        .unwrap();
    for path in
        ["opt", "opt/busway", "opt/busway/libbusway-x86_64.so", "opt/busway/libbusway-haswell.so"]
    {
        assert_eq!(
            dir.path().join(path).metadata().unwrap().permissions().mode() & 0o777,
            0o755,
            "{path}"
        );
    }
    assert!(
        text(&output.stderr).contains("other users cannot enter"),
        "the temporary folder is closed"
    );
}

#[test]
fn a_folder_that_cannot_work_is_refused() {
    for (folder, cause) in
        [("/tmp/a b", "holds ' '"), ("/tmp/a:b", "holds ':'"), ("/proc/busway", "cannot write")]
    {
        let output = busway().args(["env", "--install", folder]).output().unwrap();
        assert_eq!((output.status.code(), &*output.stdout), (Some(2), &b""[..]));
        assert!(text(&output.stderr).contains(cause), "{output:?}");
    }
}
