//! `busway compare`, on changed copies of one machine.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::{
    check::SAVED_V1,
    common::{busway_with, json, printed},
};

/// Writes the machine with every time multiplied by `slowness`, and then changed.
fn save(dir: &Path, name: &str, slowness: f64, change: impl FnOnce(&mut Value)) {
    let mut machine: Value = serde_json::from_str(SAVED_V1).unwrap();
    for measurement in machine["measurements"].as_array_mut().unwrap() {
        for clock in ["wall", "on_gpu"] {
            if let Some(time) = measurement[clock]["median_ns"].as_f64() {
                measurement[clock]["median_ns"] = json!((time * slowness) as u64);
            }
        }
    }
    change(&mut machine);
    fs::write(dir.join(name), machine.to_string()).unwrap();
}

fn halve_the_lanes(machine: &mut Value) {
    machine["gpus"][0]["driver_view"]["state"]["width"] = json!(8);
}

#[test]
fn two_machines_get_the_cause_of_their_difference() {
    let dir = tempfile::tempdir().unwrap();
    save(dir.path(), "a.json", 1.0, |_| ());
    save(dir.path(), "again.json", 1.02, |_| ());
    save(dir.path(), "b.json", 2.0, halve_the_lanes);
    let compare = |files| {
        printed(busway_with(&format!("compare {files}")).current_dir(&dir).output().unwrap())
    };
    assert!(compare("a.json again.json").starts_with("The links and their throughput agree."));
    let answer = compare("a.json b.json");
    let first_line = answer.lines().next().unwrap();
    assert!(
        first_line.contains("0.50× the")
            && first_line.contains("The link is Gen5 x8 in b.json, and Gen5 x16 in a.json"),
        "{answer}"
    );
}

#[test]
fn a_thousand_are_grouped_and_only_the_outliers_named() {
    let dir = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(4);
    for node in 0..1000 {
        // Other hardware is slower, and no outlier for that.
        let (name, slowness) = if node % 4 == 0 { ("Older", 1.3) } else { ("Newer", 1.0) };
        let slowness = slowness * (0.97 + 0.06 * random.f64()) * if node == 77 { 1.3 } else { 1.0 };
        save(dir.path(), &format!("node{node:03}.json"), slowness, |machine| {
            machine["gpus"][0]["name"] = json!(name);
            let mut second = machine["gpus"][0].clone();
            second["index"] = json!(1);
            machine["gpus"].as_array_mut().unwrap().extend((node != 501).then_some(second));
            if node == 800 {
                machine["gpus"][1]["driver_view"]["state"]["width"] = json!(8);
            }
        });
    }
    fs::write(dir.path().join("empty.json"), "").unwrap();
    let fleet = json(busway_with("compare .").current_dir(&dir));
    let column = |list: &str, key: &str| {
        fleet[list].as_array().unwrap().iter().map(|item| item[key].clone()).collect::<Value>()
    };
    assert_eq!(column("groups", "machines"), json!([750, 250]));
    assert_eq!(
        column("outliers", "file"),
        json!(["./node077.json", "./node501.json", "./node800.json"])
    );
    assert_eq!(column("outliers", "gpu"), json!([0, null, 1]));
    assert_eq!(column("unreadable", "file"), json!(["./empty.json"]));
}
