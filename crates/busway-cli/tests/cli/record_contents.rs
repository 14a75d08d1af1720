//! `busway record --contents`: what is hashed, when, and what is found.

use busway_data::recording::{Hashed, Record};
use serde_json::{Value, json};

use crate::{
    record_fixture::RecordFixture,
    report::refusal,
    scenarios::{ROUNDS, SIZE, buffers_fixture, finding, line_marked, record_scenario, records},
};

fn hashes(fixture: &RecordFixture, scenarios: &str) -> Vec<Hashed> {
    record_scenario(fixture, "--contents", scenarios);
    let hashed = |record| if let Record::Hashed(hashed) = record { Some(hashed) } else { None };
    records(fixture).into_iter().filter_map(hashed).collect()
}

/// For each copy, returns the index of the first copy with the same hash.
fn firsts(hashes: &[Hashed]) -> Vec<usize> {
    hashes
        .iter()
        .map(|one| hashes.iter().position(|other| other.hash == one.hash).unwrap())
        .collect()
}

#[test]
fn waste_is_found_at_its_line_and_only_on_request() {
    let fixture = buffers_fixture();
    for (scenarios, id, mark) in
        [("same", "repeated-upload", "repeats"), ("back", "round-trip", "returns")]
    {
        let report = record_scenario(&fixture, "--contents", scenarios);
        let sites = &finding(&report, id).unwrap_or_else(|| panic!("{report}"))["sites"];
        assert!(sites[0].as_str().unwrap().starts_with(&line_marked(mark)), "{sites}");
    }
    let report = record_scenario(&fixture, "--contents", "changing tiny");
    assert_eq!(["repeated-upload", "round-trip"].map(|id| finding(&report, id)), [None; 2]);
    assert_eq!(
        report["contents"],
        json!({"hashed_bytes": 20 * SIZE, "copied_bytes": 20 * (SIZE + 4095)})
    );
    let report = record_scenario(&fixture, "--delay 0s", "same");
    assert_eq!((finding(&report, "repeated-upload"), &report["contents"]), (None, &Value::Null));
}

#[test]
fn a_queued_copy_is_hashed_between_its_neighbours_in_the_stream() {
    let fixture = buffers_fixture();
    let pairs: Vec<_> = (0..2 * ROUNDS).map(|place| place / 2 * 2).collect();
    assert_eq!(firsts(&hashes(&fixture, "queued")), pairs);
    assert_eq!(hashes(&fixture, "held").len(), 1, "the call does not wait for its stream");
}

#[test]
fn rows_and_batches_hash_as_plain_copies_do() {
    let fixture = buffers_fixture();
    assert_eq!(firsts(&hashes(&fixture, "rows")), [0, 0]);
    assert_eq!(firsts(&hashes(&fixture, "same batch"))[ROUNDS..], [0, ROUNDS + 1]);
    assert_eq!(fixture.report("it.busway")["contents"]["hashed_bytes"], 21 * SIZE + SIZE / 2);
}

#[test]
fn what_cannot_be_read_safely_is_left_alone() {
    let fixture = buffers_fixture();
    let unmapped = if test_support::on_gpu() { "" } else { " unmapped" };
    assert_eq!(hashes(&fixture, &format!("captured managed refused tiny{unmapped}")), []);
}

#[test]
fn a_hash_means_nothing_outside_its_process() {
    let fixture = buffers_fixture();
    let [first, second] = [(); 2].map(|()| hashes(&fixture, "same"));
    assert_eq!(firsts(&first), [0; ROUNDS]);
    assert_ne!(first[0].hash, second[0].hash);
}

#[test]
fn it_does_not_go_with_accelerate() {
    let refused =
        refusal(&mut RecordFixture::new().record("--contents --accelerate ./steps up"), 2);
    assert!(refused.contains("Record once with each"), "{refused}");
}
