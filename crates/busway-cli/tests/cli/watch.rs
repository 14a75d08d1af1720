//! `busway watch`.

use serde_json::Value;

use crate::common::{busway_with, printed};

#[test]
fn each_interval_gives_a_line_for_each_gpu() {
    let watch = |words| printed(busway_with(words).env("TEST_DRIVER_GPUS", "2").output().unwrap());
    assert_eq!(watch("watch --interval 100ms --count 3 --gpu 0").lines().count(), 1 + 3);
    let lines: Vec<Value> = watch("watch --interval 0.1s --count 2 --format json")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert!(
        lines.iter().all(|line| line["schema"] == 1
            && line["up_gb_per_s"].is_f64()
            && line["link"]["width"].is_u64()),
        "{lines:?}"
    );
    if !test_support::on_gpu() {
        assert_eq!(
            lines.iter().map(|line| line["gpu"].as_u64().unwrap()).collect::<Vec<_>>(),
            [0, 1, 0, 1]
        );
        // The test driver receives twenty times what it sends.
        assert!(lines[0]["up_gb_per_s"].as_f64() > lines[0]["down_gb_per_s"].as_f64());
    }
}
