//! Recordings of the programs in `examples`, made on an H200 in format 1. Every later release must
//! read them.

use std::{fs, path::Path};

use serde_json::Value;

use crate::common::{busway, json};

#[test]
fn each_example_gets_its_finding_at_its_line_and_predicts_its_fixed_version() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/examples");
    let cases: Value =
        serde_json::from_slice(&fs::read(folder.join("cases.json")).unwrap()).unwrap();
    let mut errors = Vec::new();
    for (name, case) in cases.as_object().unwrap() {
        let [slow, twin] = ["", "_fixed"].map(|form| {
            json(busway().arg("report").arg(folder.join(format!("{name}{form}.busway.gz"))))
        });
        let (first, number) = (&slow["findings"][0], |value: &Value| value.as_f64().unwrap());
        assert!(first["id"] == name.replace('_', "-") && slow["warnings"][0].is_null(), "{slow}");
        let line = format!("{} ", case["site"].as_str().unwrap());
        assert!(first["sites"][0].as_str().unwrap().starts_with(&line), "{first}");

        let left =
            twin["findings"].as_array().unwrap().iter().find(|other| other["id"] == first["id"]);
        assert_eq!(left, None);

        let predicted = number(&case["before_s"]) - number(&first["saving_ns"]) / 1e9;
        errors.push((predicted / number(&case["after_s"]) - 1.0).abs());
    }
    errors.sort_by(f64::total_cmp);
    assert!(errors.len() == 15 && errors[7] < 0.1, "{errors:?}");
}
