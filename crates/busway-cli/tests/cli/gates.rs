//! No gate passes on part of its input, and every failure gives its reason on stderr.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    build_dir::BuildDir,
    check::SAVED_V1,
    common::{busway_with, json, printed, text},
    report::refusal,
};

const GATES: [&str; 4] =
    ["--require healthy", "--require not-faulty", "--require gen4x16", "--expect-gpus 2"];

/// `nvidia-smi -q` of working GPUs with these lanes.
fn smi(attached: usize, lanes: &[u8]) -> String {
    let gpu = |(bus, lanes)| {
        format!(
            "GPU 00000000:0{bus}:00.0\nProduct Name : NVIDIA GeForce RTX 4090\nPCIe Generation\nMax : 4\nCurrent : 4\n\
             Link Width\nMax : 16x\nCurrent : {lanes}x\nUtilization\nGPU : 97 %\n"
        )
    };
    let gpus: String = (1..).zip(lanes).map(gpu).collect();
    format!("====NVSMI LOG====\nAttached GPUs : {attached}\n{gpus}")
}

fn folder_of(files: &[(&str, &str)]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, content)| fs::write(dir.path().join(name), content).unwrap());
    dir
}

#[test]
fn a_cut_dump_passes_no_gate_even_once_it_is_saved() {
    let dir = folder_of(&[("whole.txt", &smi(2, &[16, 16])), ("cut.txt", &smi(8, &[16, 16]))]);
    let run = |words: &str| busway_with(words).current_dir(&dir).output().unwrap();
    let answer = printed(run("check --machine cut.txt --save cut.json"));
    assert!(answer.starts_with("Cannot tell") && !answer.contains("all 2"), "{answer}");
    for gate in GATES {
        assert!(printed(run(&format!("check --machine whole.txt {gate}"))).contains("all 2 GPUs"));
        for file in ["cut.txt", "cut.json"] {
            let mut check = busway_with(&format!("check --machine {file} -o out.html {gate}"));
            assert!(refusal(check.current_dir(&dir), 1).contains("Attached GPUs: 8"), "{gate}");
        }
    }
    assert!(printed(run("compare whole.txt cut.txt")).starts_with("Only part of cut.txt"));
    assert!(printed(run("compare whole.txt whole.txt cut.json")).starts_with("Cannot tell"));
}

#[test]
fn check_refuses_joined_dumps_and_compare_takes_each_machine() {
    let (good, bad) = (smi(2, &[16, 16]), smi(2, &[16, 4]));
    let dir = folder_of(&[("nodes.txt", &[&bad, &good, &good, SAVED_V1].concat())]);
    let mut check = busway_with("check --machine nodes.txt --require healthy");
    assert!(refusal(check.current_dir(&dir), 2).contains("holds 4 dumps"));
    let fleet = json(busway_with("compare nodes.txt").current_dir(&dir));
    let outliers = fleet["outliers"].as_array().unwrap();
    assert_eq!((outliers.len(), &outliers[0]["file"]), (1, &json!("nodes.txt (machine 1)")));
}

#[test]
fn a_gpu_that_was_not_read_or_not_measured_passes_no_gate() {
    let mut busy: Value = serde_json::from_str(SAVED_V1).unwrap();
    busy["failures"] =
        json!([{"case": "up/pinned", "gpu": 0, "cause": "cannot-run", "reason": "in use"}]);
    let gpu = "01:00.0 3D controller: NVIDIA Corporation GA100";
    for (machine, reason) in [
        (busy.to_string(), "could not be measured: in use"),
        (format!("{gpu}\n\tCapabilities: <access denied>\n"), "no link that could be read"),
        (format!("{gpu} (rev ff)\n"), "fallen off the bus"),
    ] {
        let dir = folder_of(&[("machine", &machine)]);
        for gate in ["--require not-faulty", "--expect-gpus 1"] {
            let mut check = busway_with(&format!("check --machine machine {gate}"));
            assert!(refusal(check.current_dir(&dir), 1).contains(reason), "{machine}");
        }
    }
}

#[test]
fn a_trace_that_is_cut_or_joined_or_a_rank_with_no_work_fails_the_limit() {
    let kernel =
        r#"{"ph": "X", "cat": "kernel", "name": "k", "ts": 1, "dur": 9, "args": {"device": 0}}"#;
    let whole = format!(r#"{{"traceEvents": [{kernel}, {kernel}]}}"#);
    let dir = folder_of(&[
        ("whole", &whole),
        ("cut", &whole[..whole.len() - 20]),
        ("joined", &whole.repeat(2)),
        (
            "idle",
            r#"{"traceEvents": [{"ph": "X", "cat": "cpu_op", "name": "f", "ts": 1, "dur": 9}]}"#,
        ),
    ]);
    for (files, status) in [("whole", 0), ("cut", 1), ("joined", 1), ("whole idle", 1)] {
        let mut report = busway_with(&format!("report --fail-above 20% {files}"));
        let reason = refusal(report.current_dir(&dir), status);
        assert_eq!(reason.contains("cannot pass"), status == 1, "{files}: {reason}");
    }
}

/// The test driver is named outright, since a real GPU cannot be made to fail.
#[test]
fn a_failure_gives_its_reason_on_stderr_wherever_the_result_goes() {
    let build_dir = BuildDir::new();
    build_dir.with_driver(&[]);
    for (words, setting, status, reason) in [
        ("bench all -o out.html", "BUSY", 3, "--load-busy"),
        ("bench jitter --format json", "BUSY", 3, "--load-busy"),
        ("bench --only up/pinned --size 64KiB -o out.csv", "BAD_LINK", 1, "came out wrong"),
        ("run --verify -o out.json ./direct", "BAD_LINK", 1, "--verify found"),
        ("check --require not-faulty -o out.prom", "BUSY", 1, "--load-busy"),
    ] {
        let mut command = busway_with(words);
        command.env("LD_LIBRARY_PATH", test_support::driver_dir()).current_dir(&build_dir.0);
        let output = command.env(format!("TEST_DRIVER_{setting}"), "1").output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{words}");
        assert!(text(&output.stderr).contains(reason), "{words}: {output:?}");
    }
}
