//! `fork`, `exec`, many threads, contexts and GPUs, device reset, and exit in mid-copy.

use std::{
    env,
    process::{self, Command},
    sync::mpsc,
    thread,
};

use crate::{
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(fork_in_mid_copy, "forked-child" = 10, "uploads" >= 1),
    rule!(fork_before_cuda, "processes" = 2, "uploads" = 2),
    rule!(exec_after_copies, "processes" = 2, "uploads" = 2),
    rule!(many_threads, "uploads" >= 4, "downloads" >= 4, "failure" = 0).verified(),
    rule!(contexts_are_created_and_destroyed, "uploads" = 7, "downloads" = 7),
    rule!(device_resets, "uploads" = 6, "downloads" = 6),
    rule!(eight_gpus, "uploads" = 8, "downloads" = 8, "other-context" = 1)
        .with(&[("TEST_DRIVER_GPUS", "8")])
        .on_test_driver(),
    rule!(exit_in_mid_copy, "uploads" >= 1),
    rule!(corruption_is_detected_and_repaired, "failure" = 1)
        .verified()
        .on_test_driver()
        .exiting_with(1),
];

/// Starts threads that copy until the process ends, and returns once each has made a copy.
unsafe fn copy_for_ever(threads: usize) {
    let (started, has_started) = mpsc::channel();
    for _ in 0..threads {
        let started = started.clone();
        thread::spawn(move || {
            start();
            let (device, mut bytes, stream) =
                (device_memory(40 * MIB), vec![1; 40 * MIB], non_blocking_stream());
            // The driver refuses calls once the process has begun to exit.
            while upload(device, &bytes, stream).and(download(&mut bytes, device, stream)).is_ok() {
                let _ = started.send(());
            }
        });
        has_started.recv().unwrap();
    }
}

unsafe fn fork_in_mid_copy() {
    start();
    let (device, bytes) = (device_memory(LARGE), noise(1, LARGE));
    pinned_memory(LARGE, 0);
    copy_for_ever(1);
    for _ in 0..10 {
        in_forked_child(|| {
            assert!(std::hint::black_box(bytes.clone()) == bytes);
            assert!(upload(device, &bytes, LEGACY).is_err());
        });
    }
}

/// `multiprocessing` and gunicorn fork before CUDA starts.
unsafe fn fork_before_cuda() {
    for seed in 0..2 {
        in_forked_child(|| {
            start();
            round_trip(seed, LARGE, LEGACY);
        });
    }
}

unsafe fn exec_after_copies() {
    start();
    round_trip(1, LARGE, LEGACY);
    if env::var_os("IS_SECOND_IMAGE").is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        panic!(
            "{}",
            std::os::unix::process::CommandExt::exec(
                again.args(env::args().skip(1)).env("IS_SECOND_IMAGE", "1")
            )
        );
    }
}

unsafe fn many_threads() {
    thread::scope(|scope| {
        for seed in 0..12 {
            scope.spawn(move || {
                start();
                let stream = [LEGACY, PER_THREAD, non_blocking_stream()][seed as usize % 3];
                (0..3).for_each(|round| round_trip(3 * seed + round, LARGE, stream));
            });
        }
    });
}

/// More contexts than the pinned budget could serve, if their rings stayed.
unsafe fn contexts_are_created_and_destroyed() {
    start();
    for seed in 0..6 {
        let context =
            query!(|out| cuCtxCreate_v2(out, CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC.0, 0))
                .unwrap();
        on_stream(LEGACY, pause);
        round_trip(seed, LARGE, LEGACY);
        call!(cuCtxDestroy_v2(context)).unwrap();
    }
    round_trip(6, LARGE, LEGACY);
}

unsafe fn device_resets() {
    for seed in 0..6 {
        start();
        round_trip(seed, LARGE, LEGACY);
        call!(cuDevicePrimaryCtxReset_v2(0)).unwrap();
        call!(cuDevicePrimaryCtxRelease_v2(0)).unwrap();
    }
}

unsafe fn eight_gpus() {
    for device in 0..8 {
        start_on(device);
        round_trip(device as u64, 64 * MIB, LEGACY);
    }
    assert!(test_support::pinned_bytes() <= 128 * MIB);
    let (on_last_gpu, bytes) = (device_memory(LARGE), noise(9, LARGE));
    start_on(0);
    upload(on_last_gpu, &bytes, LEGACY).unwrap();
    assert_holds(on_last_gpu, &bytes, LEGACY);
}

unsafe fn exit_in_mid_copy() {
    copy_for_ever(3);
    process::exit(0);
}

unsafe fn corruption_is_detected_and_repaired() {
    start();
    test_support::corrupt_next_dma();
    round_trip(1, LARGE, LEGACY);
}
