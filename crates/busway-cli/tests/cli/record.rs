//! `busway record`: what it saves, where, and what it says.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::{
    common::{busway, busway_with, json, plain, printed, text},
    foreign_programs::TRAINING,
    record_fixture::{RecordFixture, uploads},
    report::refusal,
    scenarios::lock_counters,
};

const UPLOAD: u64 = 8 << 20;

#[test]
fn the_report_goes_to_stderr_and_the_status_is_the_programs() {
    let fixture = RecordFixture::new();
    let output = fixture.record("./steps up up down fail").output().unwrap();
    assert_eq!((output.status.code(), text(&output.stdout)), (Some(5), String::new()));
    let stderr = text(&output.stderr);
    assert!(
        stderr.contains("HtoD pageable") && stderr.contains("saved \"steps.busway\""),
        "{stderr}"
    );

    let report = fixture.report("steps.busway");
    let copies = &report["devices"][0]["copies"];
    assert_eq!((uploads(&report), &copies["HtoD/pageable"]["bytes"]), (2, &json!(2 * UPLOAD)));
    assert_eq!(copies["DtoH/pageable"]["count"], 1);
    assert_eq!(report["warnings"], json!([]));
    // A real GPU is not loaded while another test is using it.
    assert!(report["ceiling"]["basis"] == "measured" || test_support::on_gpu());
}

#[test]
fn every_thread_is_recorded_through_a_fork_and_closed_files() {
    let fixture = RecordFixture::new();
    // The real driver has descriptors of its own.
    let close = if test_support::on_gpu() { "fork" } else { "close" };
    let output =
        fixture.record(&format!("-q ./steps up fork threads {close} up")).output().unwrap();
    assert_eq!((text(&output.stderr), printed(output)), (String::new(), "done\n".to_owned()));
    assert_eq!(uploads(&fixture.report("steps.busway")), 6);
}

#[test]
fn child_processes_are_the_ranks_of_one_job() {
    let fixture = RecordFixture::new();
    let job = "RANK=1 ./steps up up & RANK=0 ./steps up & ./steps; wait";
    printed(fixture.record("--save job.busway sh -c").arg(job).output().unwrap());
    let report = fixture.report("job.busway");
    let ranks = report["devices"].as_array().unwrap().iter();
    let ranks =
        ranks.map(|device| json!([device["rank"], device["copies"]["HtoD/pageable"]["count"]]));
    assert_eq!(Value::from_iter(ranks), json!([[0, 1], [1, 2]]));
}

#[test]
fn an_nvtx_range_narrows_the_report() {
    let fixture = RecordFixture::new();
    printed(fixture.record("./steps up push up up pop up").output().unwrap());
    let within = json(busway_with("report --range <step>").arg(fixture.path("steps.busway")));
    assert_eq!(uploads(&within), 2);
}

#[test]
fn an_accelerated_copy_is_still_one_copy() {
    let fixture = RecordFixture::new();
    printed(fixture.record("--save before.busway ./steps up up down").output().unwrap());
    printed(
        fixture.record("--accelerate --save after.busway ./steps up up down").output().unwrap(),
    );
    let copies = &fixture.report("after.busway")["devices"][0]["copies"];
    let totals = |kind: &str| json!([copies[kind]["count"], copies[kind]["bytes"]]);
    assert_eq!(
        [totals("HtoD/staged"), totals("DtoH/staged")],
        [json!([2, 2 * UPLOAD]), json!([1, UPLOAD])],
        "{copies}"
    );
    let files = ["before.busway", "after.busway"].map(|name| fixture.path(name));
    assert!(json(busway().arg("compare").args(files))["fixed"].is_array());
}

#[test]
fn a_file_is_replaced_only_with_force_and_only_if_the_command_starts() {
    let fixture = RecordFixture::new();
    fs::write(fixture.path("steps.busway"), "kept").unwrap();
    assert!(refusal(&mut fixture.record("--save steps.busway ./steps up"), 2).contains("--force"));
    assert!(refusal(&mut fixture.record("-o steps.busway ./steps up"), 2).contains("--save"));
    refusal(&mut fixture.record("--force --save steps.busway ./missing"), 127);
    printed(fixture.record("./steps up").output().unwrap());
    assert_eq!(fs::read_to_string(fixture.path("steps.busway")).unwrap(), "kept");

    printed(fixture.record("--force --save steps.busway ./steps up up").output().unwrap());
    assert_eq!(fixture.recordings(), ["steps-2.busway", "steps.busway"]);
    assert_eq!(
        ["steps-2.busway", "steps.busway"].map(|name| uploads(&fixture.report(name))),
        [1, 2]
    );
}

#[test]
fn force_keeps_a_recording_when_nothing_was_recorded() {
    let fixture = RecordFixture::new();
    printed(fixture.record("./steps up").output().unwrap());
    for command in ["true", "--delay 1h ./steps up up"] {
        let mut record =
            fixture.record(&format!("--force --save steps.busway -o r.json {command}"));
        assert!(refusal(&mut record, 0).contains("is as it was"));
        assert!(fs::read_to_string(fixture.path("r.json")).unwrap().contains("no-gpu-work"));
        assert_eq!(uploads(&fixture.report("steps.busway")), 1);
        assert_eq!(fixture.recordings(), ["steps.busway"]);
    }
}

#[test]
fn a_recording_can_go_to_a_stream() {
    let fixture = RecordFixture::new();
    let output = fixture.record("--save - sh -c").arg("./steps up up >/dev/null").output().unwrap();
    assert_eq!(fixture.recordings(), [""; 0]);
    fs::write(fixture.path("piped"), output.stdout).unwrap();
    assert_eq!(uploads(&fixture.report("piped")), 2);
}

#[test]
fn a_command_with_no_gpu_work_leaves_no_file_and_is_told_why() {
    let fixture = RecordFixture::new();
    assert!(refusal(&mut fixture.record("true"), 0).contains("never started CUDA"));
    assert!(refusal(&mut fixture.record("--delay 1h ./steps up"), 0).contains("--delay"));
    assert_eq!(fixture.recordings(), [""; 0]);
}

#[test]
fn a_recording_holds_no_variables_or_arguments() {
    let fixture = RecordFixture::new();
    let mut command = fixture.record("./steps up argument-secret");
    printed(command.env("TOKEN", "variable-secret").output().unwrap());
    let content = text(&fs::read(fixture.path("steps.busway")).unwrap());
    assert!(content.contains("cuMemcpyHtoD") && !content.contains("secret"));
}

#[test]
fn the_report_can_go_to_a_file() {
    let fixture = RecordFixture::new();
    printed(fixture.record("-o page.html ./steps push up pop").output().unwrap());
    let page = fs::read_to_string(fixture.path("page.html")).unwrap();
    assert!(page.contains("HtoD pageable") && !page.contains("<step>"));
}

#[test]
fn a_failure_of_ours_is_explained_and_the_program_runs_on() {
    let fixture = RecordFixture::new();
    let failures = [
        (("BUSWAY_CUPTI", "/missing/libcupti.so"), "Set BUSWAY_CUPTI"),
        (("BUSWAY_CUPTI", "libc.so.6"), "Set BUSWAY_CUPTI"),
        (("TEST_DRIVER_SUBSCRIBED", "1"), "Another profiler"),
    ];
    for ((name, value), advice) in &failures[..if test_support::on_gpu() { 2 } else { 3 }] {
        let output = fixture.record("./steps up").env(name, value).output().unwrap();
        assert_eq!(text(&output.stderr).matches(advice).count(), 1, "{output:?}");
        assert_eq!(printed(output), "done\n");
    }
}

#[test]
fn cupti_is_found_in_the_python_environment_or_else_its_install_line_is_given() {
    test_support::needs_test_driver();
    let has_toolkit =
        ["/usr/local/cuda", "/opt/cuda"].map(Path::new).iter().any(|dir| dir.exists());
    test_support::skip_unless(!has_toolkit, "the CUDA toolkit here has a CUPTI to find");
    let fixture = RecordFixture::new();
    let link = |name: &str| {
        fs::create_dir_all(fixture.path(name).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(
            test_support::driver_dir().join("libcuda.so.1"),
            fixture.path(name),
        )
        .unwrap();
    };
    let record = || {
        let mut command = fixture.record("./steps up");
        command
            .env("LD_LIBRARY_PATH", fixture.path("driver"))
            .env("VIRTUAL_ENV", fixture.path("venv"));
        refusal(
            command.env_remove("CONDA_PREFIX").env_remove("CUDA_HOME").env_remove("CUDA_PATH"),
            0,
        )
    };
    link("driver/libcuda.so.1");
    assert!(record().contains("pip install nvidia-cuda-cupti"));
    link("venv/lib/python3.12/site-packages/nvidia/cuda_cupti/lib/libcupti.so.12");
    assert!(record().contains("saved"));
}

#[test]
fn pytorch_training_gives_identical_losses() {
    test_support::needs_gpu();
    let fixture = RecordFixture::new();
    fs::write(fixture.path("training.py"), TRAINING).unwrap();
    let cache = ("TORCHINDUCTOR_CACHE_DIR", fixture.path(""));
    let alone = plain("python3").arg(fixture.path("training.py")).env(cache.0, &cache.1).output();
    let losses = printed(alone.unwrap());
    let check = &|option: &str| {
        let (file, _lock) = (format!("{}.busway", &option[2..]), lock_counters(option));
        let mut command = fixture.record(&format!("{option} --save {file} python3 training.py"));
        assert_eq!(printed(command.env(cache.0, &cache.1).output().unwrap()), losses, "{option}");
        let report = fixture.report(&file);
        assert!(uploads(&report) >= 36 && report["warnings"] == json!([]), "{report}");
    };
    std::thread::scope(|scope| {
        for option in ["--quiet", "--contents", "--counters"] {
            scope.spawn(move || check(option));
        }
    });
}
