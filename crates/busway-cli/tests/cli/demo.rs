//! `busway demo`. On the test driver its figures mean nothing, so only its shape is checked.

use crate::common::{busway, printed, run_with_summary, text};

#[test]
fn it_compares_three_copy_methods() {
    let report = printed(busway().arg("demo").output().unwrap());
    assert!(
        report.starts_with("busway moved ") && !report.contains("left copies to the driver"),
        "{report}"
    );
    assert_eq!(report.matches("GB/s").count(), 6, "{report}");

    let json = printed(busway().args(["demo", "--format", "json"]).output().unwrap());
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(
        (&json["schema"], &json["round_trip"]["engine"]["down"]["samples"]),
        (&1.into(), &5.into())
    );
}

#[test]
fn without_a_gpu_it_says_so_and_fails_only_if_one_was_named() {
    let demo = |arguments: &[&str]| {
        busway()
            .env("TEST_DRIVER_GPUS", "0")
            .env("CUDA_VISIBLE_DEVICES", "")
            .arg("demo")
            .args(arguments)
            .output()
            .unwrap()
    };
    assert!(
        printed(demo(&[])).starts_with("There is no GPU to measure: the NVIDIA driver sees no GPU")
    );
    let recorded: serde_json::Value =
        serde_json::from_str(&printed(demo(&["--format", "json"]))).unwrap();
    assert_eq!(recorded["check"]["gpus"][0]["verdict"], "healthy");
    assert_eq!(recorded["report"]["findings"][0]["id"], "pageable");
    assert!(recorded["no_gpu"].is_string());
    let named = demo(&["--gpu", "0"]);
    assert_eq!(named.status.code(), Some(3));
    assert!(text(&named.stderr).contains("CUDA_VISIBLE_DEVICES"));
}

#[test]
fn its_plain_copies_stay_plain_under_the_preload() {
    let (output, summary) = run_with_summary(|run| run.arg(busway().get_program()).arg("demo"));
    assert!(printed(output).starts_with("busway moved "));
    assert_eq!(summary.taken_over, Default::default());
}
