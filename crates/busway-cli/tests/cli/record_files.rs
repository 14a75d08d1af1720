//! Uploads from mapped files: what a recording says of them, and what `busway run` is predicted to gain.

use std::fs::File;

use busway_data::recording::{self, Record};

use crate::{common::printed, record_fixture::RecordFixture};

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
