//! Copies keep their place in the program's streams, and add no waits.

use std::{sync::mpsc, thread, time::Duration};

use crate::{
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(copies_follow_earlier_work, "uploads" = 6, "downloads" = 6),
    rule!(source_is_read_after_earlier_work, "uploads" = 2),
    rule!(source_is_read_before_return, "uploads" = 2),
    rule!(short_upload_does_not_wait_for_its_stream, "stream-busy" = 1, "uploads" = 0),
    rule!(short_upload_does_not_wait_for_other_streams, "uploads" >= 2),
    rule!(waiting_copies_hold_nothing, "downloads" >= 4, "uploads" = 1),
    rule!(a_long_wait_ends_in_the_drivers_copy, "stream-stalled" = 1, "uploads" = 1),
    rule!(a_driver_that_buffers_more, "stream-stalled" = 1, "stream-busy" = 3, "uploads" = 1)
        .with(BUFFERS_ALL)
        .on_test_driver(),
    rule!(a_driver_that_buffers_batches, "stream-stalled" = 1).with(BUFFERS_ALL).on_test_driver(),
    rule!(a_driver_that_queues_downloads, "stream-stalled" = 1)
        .with(&[("TEST_DRIVER_QUEUED_DOWNLOADS", "1")])
        .on_test_driver(),
    rule!(a_link_that_stalls_in_mid_copy, "stream-stalled" = 1).with(BUFFERS_ALL).on_test_driver(),
];

const BUFFERS_ALL: &[(&str, &str)] = &[("TEST_DRIVER_BUFFERED", "1073741824")];

/// The longest upload that the driver buffers without waiting.
const BUFFERED: usize = 2 * MIB;

unsafe fn copies_follow_earlier_work() {
    start();
    let (device, earlier) = (device_memory(LARGE), pinned_memory(LARGE, 0));
    let (blocking, non_blocking) = (blocking_stream(), non_blocking_stream());
    let orders = [
        (LEGACY, LEGACY),
        (PER_THREAD, PER_THREAD),
        (non_blocking, non_blocking),
        (blocking, LEGACY),
        (LEGACY, blocking),
        (PER_THREAD, LEGACY),
    ];
    for (index, (first, second)) in orders.into_iter().enumerate() {
        earlier.fill(index as u8);
        let queue_slow_upload = || {
            on_stream(first, pause);
            upload(device, earlier, first).unwrap();
        };
        let mut bytes = noise(index as u64, LARGE);
        queue_slow_upload();
        upload(device, &bytes, second).unwrap();
        call!(cuCtxSynchronize()).unwrap();
        assert_holds(device, &bytes, LEGACY);

        queue_slow_upload();
        download(&mut bytes, device, second).unwrap();
        assert!(bytes == *earlier, "case {index}");
    }
}

unsafe fn source_is_read_after_earlier_work() {
    start();
    let device = device_memory(LARGE);
    for (writer, reader) in [(LEGACY, LEGACY), (LEGACY, blocking_stream())] {
        let mut bytes = vec![1u8; LARGE];
        // The driver reads the first 2 MiB early, so only the rest can be compared with it.
        let tail = bytes[3 * MIB..].as_mut_ptr();
        on_stream(writer, move || {
            pause();
            tail.write_bytes(2, LARGE - 3 * MIB);
        });
        upload(device, &bytes, reader).unwrap();
        call!(cuCtxSynchronize()).unwrap();
        assert_holds(device, &bytes, LEGACY);
    }
}

unsafe fn source_is_read_before_return() {
    start();
    let stream = non_blocking_stream();
    for len in [BUFFERED, 40 * MIB] {
        let (device, mut bytes) = (device_memory(len), noise(1, len));
        upload(device, &bytes, stream).unwrap();
        bytes.rchunks_mut(4096).for_each(|page| page.fill(0));
        assert_holds(device, &noise(1, len), stream);
    }
}

unsafe fn short_upload_does_not_wait_for_its_stream() {
    start();
    let (device, bytes, stream, gate) =
        (device_memory(BUFFERED), noise(1, BUFFERED), non_blocking_stream(), Gate::new());
    gate.hold(stream);
    upload(device, &bytes, stream).unwrap();
    gate.open();
    assert_holds(device, &bytes, stream);
}

/// Blocked streams with copies queued fill the hardware's queues, which stalls an idle stream too.
unsafe fn short_upload_does_not_wait_for_other_streams() {
    start();
    let (device, stream, gate) = (device_memory(BUFFERED), non_blocking_stream(), Gate::new());
    let (other_device, pinned) = (device_memory(MIB), pinned_memory(MIB, 0));
    upload(device, &noise(1, BUFFERED), stream).unwrap();
    call!(cuCtxSynchronize()).unwrap();
    for other in [(); 8].map(|()| non_blocking_stream()) {
        gate.hold(other);
        upload(other_device, pinned, other).unwrap();
        download(pinned, other_device, other).unwrap();
    }
    let hold_dmas = |hold| {
        if !test_support::on_gpu() {
            test_support::hold_dmas(hold)
        }
    };
    hold_dmas(true);
    upload(device, &noise(2, BUFFERED), stream).unwrap();
    // This one must not take the ring from under the last. The real driver has no buffer left for it.
    let second = (!test_support::on_gpu()).then(|| device_memory(BUFFERED));
    second.inspect(|&second| upload(second, &noise(3, BUFFERED), non_blocking_stream()).unwrap());
    gate.open();
    hold_dmas(false);
    call!(cuCtxSynchronize()).unwrap();
    assert_holds(device, &noise(2, BUFFERED), stream);
    second.inspect(|&second| assert_holds(second, &noise(3, BUFFERED), stream));
}

/// More threads wait on a stream than busway has rings, and a copy on another stream still passes.
unsafe fn waiting_copies_hold_nothing() {
    start();
    let (device, held, gate) = (device_memory(LARGE), non_blocking_stream() as usize, Gate::new());
    let (other_device, other_stream, bytes) =
        (device_memory(LARGE), non_blocking_stream(), noise(1, LARGE));
    gate.hold(held as CUstream);
    let (done, is_done) = mpsc::channel();
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(move || {
                start();
                download(&mut vec![1; LARGE], device, held as CUstream).unwrap();
            });
        }
        // The driver's own pageable copies can queue behind each other, so only busway is held to this.
        scope.spawn(move || {
            let was_in_time = is_done
                .recv_timeout(Duration::from_secs(if under_busway() { 20 } else { 0 }))
                .is_ok();
            gate.open();
            assert!(was_in_time || !under_busway());
        });
        pause();
        upload(other_device, &bytes, other_stream).unwrap();
        assert_holds(other_device, &bytes, other_stream);
        let _ = done.send(());
    });
}

/// A driver that blocks gives busway no reason to stop waiting for later copies.
unsafe fn a_long_wait_ends_in_the_drivers_copy() {
    start();
    let (device, stream) = (device_memory(LARGE), non_blocking_stream());
    for (seed, wait) in [(1, 1500), (2, 50)] {
        let bytes = noise(seed, LARGE);
        on_stream(stream, move || thread::sleep(Duration::from_millis(wait)));
        upload(device, &bytes, stream).unwrap();
        assert_holds(device, &bytes, stream);
    }
}

/// The stream waits for the very thread that copies, which only a buffering driver allows.
unsafe fn a_driver_that_buffers_more() {
    start();
    let (device, stream) = (device_memory(LARGE), non_blocking_stream());
    for seed in 0..4 {
        let gate = Gate::new();
        gate.hold(stream);
        upload(device, &noise(seed, LARGE), stream).unwrap();
        gate.open();
        assert_holds(device, &noise(seed, LARGE), stream);
    }
    call!(cuCtxSynchronize()).unwrap();
    upload(device, &noise(9, LARGE), stream).unwrap();
    assert_holds(device, &noise(9, LARGE), stream);
}

unsafe fn a_driver_that_buffers_batches() {
    start();
    let (mut device, bytes, stream, gate) =
        (device_memory(LARGE), noise(1, LARGE), non_blocking_stream(), Gate::new());
    let order = CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    let mut attributes = CUmemcpyAttributes { srcAccessOrder: order, ..Default::default() };
    let (mut from, mut len) = (bytes.as_ptr() as u64, LARGE);
    gate.hold(stream);
    call!(cuMemcpyBatchAsync_v2(
        &mut device,
        &mut from,
        &mut len,
        1,
        &mut attributes,
        &mut 0,
        1,
        stream
    ))
    .unwrap();
    gate.open();
    assert_holds(device, &bytes, stream);
}

unsafe fn a_driver_that_queues_downloads() {
    start();
    let (device, bytes, stream, gate) =
        (device_memory(LARGE), noise(1, LARGE), non_blocking_stream(), Gate::new());
    let mut returned = vec![0; LARGE];
    upload(device, &bytes, stream).unwrap();
    gate.hold(stream);
    download(&mut returned, device, stream).unwrap();
    gate.open();
    call!(cuStreamSynchronize(stream)).unwrap();
    assert!(returned == bytes);
}

/// The stream is idle, but its DMAs are stuck, and the copy is longer than a staging buffer.
unsafe fn a_link_that_stalls_in_mid_copy() {
    start();
    let (device, bytes, stream) =
        (device_memory(40 * MIB), noise(1, 40 * MIB), non_blocking_stream());
    test_support::hold_dmas(true);
    upload(device, &bytes, stream).unwrap();
    test_support::hold_dmas(false);
    assert_holds(device, &bytes, stream);
}
