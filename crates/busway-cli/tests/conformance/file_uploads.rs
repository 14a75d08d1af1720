//! A file that the program keeps uploading from is pinned in place, and the program cannot tell.

use std::{fs, os::unix::fs::FileExt, thread};

use busway_cuda::{MemoryKind, PointerInfo, call};

use crate::{
    files::*,
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(a_file_read_once_is_not_pinned, "pinned_mib" = 0, "first-read" >= 1),
    rule!(any_part_of_a_pinned_file, "file_uploads" >= 20, "pinned_mib" = 70).verified(),
    rule!(a_pinned_file_on_one_core, "file_uploads" = 2, "uploads" = 0)
        .with(&[("LOCAL_WORLD_SIZE", "4096")]),
    rule!(a_pinned_file_stays_pageable, "file_uploads" = 3, "pinned" = 1),
    rule!(a_pinned_file_keeps_stream_order, "file_uploads" >= 3),
    rule!(a_short_file_upload_does_not_wait_for_its_stream, "file_uploads" >= 2, "busy" >= 1),
    rule!(a_captured_file_upload, "file_uploads" = 2, "capture" = 1),
    rule!(bad_uploads_from_a_pinned_file, "file_uploads" = 2, "bad-range" = 1),
    rule!(threads_share_a_pinned_file, "file_uploads" >= 10),
    rule!(driver_calls_for_a_pinned_file_fail, "file_uploads" >= 2, "failure" >= 5)
        .on_test_driver(),
];

unsafe fn a_file_read_once_is_not_pinned() {
    let (file, target) = (DataFile::new(1, 24 * MIB), Target::new(3 * MIB));
    let mapped = file.map();
    settle();
    for (part, expected) in mapped.chunks(3 * MIB - 77).zip(file.bytes.chunks(3 * MIB - 77)) {
        target.check(part, expected);
    }
    assert_eq!(file.mappings(), 1);
}

unsafe fn any_part_of_a_pinned_file() {
    let (file, target) = (DataFile::new(1, 71 * MIB + 5), Target::new(72 * MIB));
    // As llama.cpp does, it unmaps the start that it no longer needs.
    let mapped = file.map();
    libc::munmap(mapped.as_ptr() as _, MIB);
    let (mapped, bytes) = (&mapped[MIB..], &file.bytes[MIB..]);
    target.warm_up(mapped, bytes);
    let mut random = fastrand::Rng::with_seed(1);
    for boundary in [0, 32 * MIB, 64 * MIB, mapped.len()].repeat(6) {
        let len = random.usize(MIB / 4..5 * MIB);
        let start = boundary.saturating_sub(random.usize(..len)).min(mapped.len() - len);
        let (part, expected) = (&mapped[start..][..len], &bytes[start..][..len]);
        // A short asynchronous upload is left to the driver whenever its stream is slow.
        call!(cuMemcpyHtoD_v2(target.device, part.as_ptr().cast(), len)).unwrap();
        call!(cuCtxSynchronize()).unwrap();
        assert_holds(target.device, expected, target.stream);
    }
}

unsafe fn a_pinned_file_on_one_core() {
    let file = DataFile::new(1, LARGE);
    Target::new(LARGE).warm_up(file.map(), &file.bytes);
}

unsafe fn a_pinned_file_stays_pageable() {
    let (file, target) = (DataFile::new(1, 6 * MIB), Target::new(6 * MIB));
    let mapped = file.map();
    target.warm_up(mapped, &file.bytes);
    let start = mapped.as_ptr().cast_mut().cast();
    assert_eq!(PointerInfo::of(start as u64).unwrap().kind, MemoryKind::Pageable);
    show("unregister", call!(cuMemHostUnregister(start)));
    call!(cuMemHostRegister_v2(start, mapped.len(), CU_MEMHOSTREGISTER_READ_ONLY)).unwrap();
    target.check(mapped, &file.bytes);
    call!(cuMemHostUnregister(start)).unwrap();
    target.check(mapped, &file.bytes);
}

/// Earlier work changes the file through another mapping, and later work must see the upload.
unsafe fn a_pinned_file_keeps_stream_order() {
    let (mut file, target) = (DataFile::new(1, LARGE), Target::new(LARGE));
    let (mapped, writer) = (file.map(), file.open_for_writing());
    target.warm_up(mapped, &file.bytes);
    let earlier = pinned_memory(LARGE, 0);
    on_stream(target.stream, pause);
    target.upload(earlier);
    target.check(mapped, &file.bytes);

    // The driver reads the first 2 MiB early, so only the rest can be compared with it.
    file.bytes[3 * MIB..].fill(7);
    let tail = file.bytes[3 * MIB..].to_vec();
    on_stream(target.stream, move || {
        pause();
        writer.set_len(3 * MIB as u64).unwrap();
        writer.write_all_at(&tail, 3 * MIB as u64).unwrap();
    });
    target.check(mapped, &file.bytes);
}

/// The stream waits for this very thread, which overwrites the file before it lets the stream go on.
unsafe fn a_short_file_upload_does_not_wait_for_its_stream() {
    let (file, target, gate) = (DataFile::new(1, 4 * MIB), Target::new(4 * MIB), Gate::new());
    let mapped = file.map();
    target.warm_up(mapped, &file.bytes);
    (0..20).for_each(|_| target.upload(&mapped[..MIB]));
    gate.hold(target.stream);
    target.upload(&mapped[MIB..2 * MIB]);
    file.open_for_writing().write_all_at(&vec![0; 4 * MIB], 0).unwrap();
    gate.open();
    assert_holds(target.device, &file.bytes[MIB..2 * MIB], target.stream);
}

unsafe fn a_captured_file_upload() {
    let (file, target) = (DataFile::new(1, LARGE), Target::new(LARGE));
    let mapped = file.map();
    target.warm_up(mapped, &file.bytes);
    begin_capture(target.stream);
    target.upload(mapped);
    let graph = query!(|out| cuStreamEndCapture(target.stream, out)).unwrap();
    let graph = query!(|out| cuGraphInstantiateWithFlags(out, graph, 0)).unwrap();
    fs::write(&file.path, noise(2, LARGE)).unwrap();
    call!(cuGraphLaunch(graph, target.stream)).unwrap();
    assert_holds(target.device, &noise(2, LARGE), target.stream);
}

unsafe fn bad_uploads_from_a_pinned_file() {
    let (file, target) = (DataFile::new(1, LARGE), Target::new(LARGE));
    let mapped = file.map();
    target.warm_up(mapped, &file.bytes);
    show("past the end", upload(target.device + 1, mapped, target.stream));
    assert_holds(target.device, &file.bytes, target.stream);
}

unsafe fn threads_share_a_pinned_file() {
    let file = DataFile::new(1, 40 * MIB);
    let (mapped, bytes) = (file.map(), &file.bytes);
    settle();
    thread::scope(|scope| {
        for seed in 0..4 {
            scope.spawn(move || {
                let (target, mut random) = (Target::new(4 * MIB), fastrand::Rng::with_seed(seed));
                for _ in 0..40 {
                    let (start, len) = (random.usize(..36 * MIB), random.usize(MIB / 4..4 * MIB));
                    target.upload(&mapped[..len]);
                    target.check(&mapped[start..][..len], &bytes[start..][..len]);
                }
            });
        }
    });
}

unsafe fn driver_calls_for_a_pinned_file_fail() {
    let (file, target) = (DataFile::new(1, LARGE), Target::new(LARGE));
    let mapped = file.map();
    target.warm_up(mapped, &file.bytes);
    for skip in 0..20 {
        _ = under_busway() && test_support::fail_calls(c"cu", skip, 1) > 0;
        target.upload(&mapped[skip as usize..]);
        test_support::stop_failing();
        assert_holds(target.device, &file.bytes[skip as usize..], target.stream);
    }
}
