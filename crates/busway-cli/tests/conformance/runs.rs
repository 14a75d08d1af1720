//! Short copies that follow each other closely are staged, and keep the driver's rules.

use crate::{
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(a_run_of_uploads_from_one_buffer, "copies_in_runs" >= 5),
    rule!(a_run_of_downloads, "copies_in_runs" >= 5).verified(),
    rule!(a_run_on_two_streams, "copies_in_runs" >= 5),
    rule!(a_run_does_not_wait_for_its_stream, "copies_in_runs" >= 1),
    rule!(short_copies_with_pauses_are_no_run, "copies_in_runs" = 0, "small" >= 5),
];

/// Lengths from the shortest that is staged to just past the longest that the driver buffers.
fn lengths(count: usize) -> impl Iterator<Item = usize> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(move |index| random.usize(MIB / 4..if index % 8 == 0 { 3 * MIB } else { MIB }))
}

/// Each source is overwritten as soon as its call returns.
unsafe fn upload_in_turns(streams: &[CUstream]) {
    let mut expected = noise(1, lengths(60).sum());
    let (device, mut source, mut start) = (device_memory(expected.len()), expected.clone(), 0);
    for (len, &stream) in lengths(60).zip(streams.iter().cycle()) {
        let part = &mut source[start..][..len];
        upload(device + start as u64, part, stream).unwrap();
        (part[0], part[len - 1]) = (!part[0], !part[len - 1]);
        start += len;
    }
    call!(cuCtxSynchronize()).unwrap();
    assert_holds(device, &expected, streams[0]);
    // A long copy must not take the ring from under a run.
    expected.reverse();
    (0..8).for_each(|_| upload(device, &source[..MIB], streams[0]).unwrap());
    upload(device, &expected, streams[0]).unwrap();
    assert_holds(device, &expected, streams[0]);
}

unsafe fn a_run_of_uploads_from_one_buffer() {
    start();
    upload_in_turns(&[non_blocking_stream()]);
}

unsafe fn a_run_on_two_streams() {
    start();
    upload_in_turns(&[non_blocking_stream(), PER_THREAD]);
}

unsafe fn a_run_of_downloads() {
    start();
    let bytes = noise(1, lengths(60).sum());
    let (device, mut returned, mut start) = (device_memory(bytes.len()), vec![1; bytes.len()], 0);
    upload(device, &bytes, LEGACY).unwrap();
    for len in lengths(60) {
        download(&mut returned[start..][..len], device + start as u64, LEGACY).unwrap();
        start += len;
        assert_eq!(returned[start - 1], bytes[start - 1]);
    }
    assert!(returned == bytes);
}

/// The driver buffers two uploads, whatever came before them.
unsafe fn a_run_does_not_wait_for_its_stream() {
    start();
    let (device, bytes, stream) = (device_memory(MIB), noise(1, MIB), non_blocking_stream());
    for _ in 0..10 {
        let (gate, other) = (Gate::new(), vec![1; MIB / 2]);
        (0..14).for_each(|_| upload(device, &other, stream).unwrap());
        gate.hold(stream);
        upload(device, &bytes[..MIB / 2], stream).unwrap();
        upload(device + MIB as u64 / 2, &bytes[MIB / 2..], stream).unwrap();
        gate.open();
        assert_holds(device, &bytes, stream);
    }
}

unsafe fn short_copies_with_pauses_are_no_run() {
    start();
    let (device, bytes) = (device_memory(MIB / 2), noise(1, MIB / 2));
    for _ in 0..5 {
        upload(device, &bytes, LEGACY).unwrap();
        pause();
    }
    assert_holds(device, &bytes, LEGACY);
}
