//! Uploads from mapped files: what a recording says of them, and what `busway run` is predicted to gain.

use std::{fs::File, path::Path};

use busway_data::recording::{self, Record};

use crate::{
    common::{busway, json, printed},
    record_fixture::RecordFixture,
};

#[test]
fn a_recording_has_the_file_offset_of_each_upload_from_a_mapping() {
    let fixture = RecordFixture::of("mapped", include_str!("programs/mapped.c"), &[]);
    printed(fixture.record("--save out.busway -- ./mapped").output().unwrap());
    let mut offsets = Vec::new();
    recording::read(File::open(fixture.path("out.busway")).unwrap(), |_, _, record| {
        if let Record::FileSource { offset, .. } = record {
            offsets.push(offset >> 20);
        }
    })
    .unwrap();
    assert_eq!(offsets, [1, 2, 3, 4, 1, 2, 3, 4]);
}

/// Both are `benchmarks/llama.py`'s prefill with experts of 0.84 MiB, recorded on an H200.
#[test]
fn llama_cpp_under_run_is_predicted_from_its_plain_recording() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/traces");
    let [plain, accelerated] = ["llama", "llama_accelerated"]
        .map(|name| json(busway().arg("report").arg(folder.join(format!("{name}.busway.gz")))));
    let [predicted, measured] = [&plain["what_if"]["run"], &accelerated["what_if"]["unchanged"]]
        .map(|prediction| prediction["span_ns"].as_f64().unwrap());
    assert!((predicted / measured - 1.0).abs() < 0.1, "{predicted} against {measured}");
    assert_eq!(plain["findings"][0]["id"], "pageable");
}
