//! Pinned files stay well inside free memory, and are given back without stalling the program.

use std::{fs, os::unix::fs::FileExt, ptr, thread, time::Duration};

use crate::{
    files::*,
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(an_unmapped_file_is_unpinned, "file_uploads" = 2),
    rule!(unpinning_waits_for_an_idle_gpu, "file_uploads" = 2),
    rule!(unpinning_leaves_a_capture_intact, "file_uploads" = 2),
    rule!(unpinning_ignores_an_abandoned_capture, "file_uploads" = 2),
    rule!(unpinning_never_catches_a_waiting_kernel, "file_uploads" >= 12).on_test_driver(),
    rule!(an_impossible_allocation_unpins_nothing, "file_uploads" = 3),
    rule!(a_stalled_gpu_when_memory_runs_short, "file_uploads" = 2).only_if(can_mount),
    rule!(a_file_that_is_not_cached, "not-cached" >= 1, "pinned_mib" = 0),
    rule!(little_free_memory, "low-memory" >= 1, "pinned_mib" = 0).only_if(can_mount),
    rule!(a_file_larger_than_memory, "low-memory" >= 1, "pinned_mib" = 0).only_if(can_mount),
    rule!(memory_runs_short, "file_uploads" = 2, "low-memory" = 3).only_if(can_mount),
    rule!(pinning_a_file_is_refused, "refused" >= 1, "pinned_mib" = 0, "uploads" = 3)
        .with(&[("TEST_DRIVER_PIN_LIMIT", "16777216")])
        .on_test_driver(),
    rule!(the_program_needs_capped_pinned_memory, "file_uploads" = 1)
        .with(&[("TEST_DRIVER_PIN_CAP", "50331648")])
        .on_test_driver(),
];

unsafe fn unmapped_pinned_file(before_unmapping: impl FnOnce(Target)) -> (DataFile, Target) {
    let (file, target) = (DataFile::new(1, LARGE), Target::new(LARGE));
    let mapped = file.map();
    target.warm_up(mapped, &file.bytes);
    before_unmapping(target);
    libc::munmap(mapped.as_ptr() as _, LARGE);
    (file, target)
}

/// Long enough for busway to notice that a file is no longer mapped.
fn wait_for_a_check() {
    thread::sleep(Duration::from_millis(700));
}

unsafe fn an_unmapped_file_is_unpinned() {
    let (file, _) = unmapped_pinned_file(drop);
    wait_until(|| file.mappings() == 0 && file.descriptors().is_empty());
}

/// Unpinning would wait for the stream, and block the upload that comes before the gate opens.
unsafe fn unpinning_waits_for_an_idle_gpu() {
    let mut gate = None;
    let (file, target) =
        unmapped_pinned_file(|_| gate.insert(Gate::new()).hold(non_blocking_stream()));
    wait_for_a_check();
    target.upload(&[1; 100]);
    gate.unwrap().open();
    wait_until(|| file.mappings() == 0);
}

unsafe fn unpinning_leaves_a_capture_intact() {
    let (file, target) = unmapped_pinned_file(|target| begin_capture(target.stream));
    wait_for_a_check();
    call!(cuStreamEndCapture(target.stream, &mut ptr::null_mut())).unwrap();
    wait_until(|| file.mappings() == 0);
}

unsafe fn unpinning_ignores_an_abandoned_capture() {
    let (file, _) = unmapped_pinned_file(|target| {
        begin_capture(target.stream);
        call!(cuStreamDestroy_v2(target.stream)).unwrap();
    });
    wait_until(|| file.mappings() == 0);
}

/// As with a collective, each kernel ends only after a later call.
unsafe fn unpinning_never_catches_a_waiting_kernel() {
    let files = [(); 12].map(|()| DataFile::new(1, 2 * MIB));
    let (target, flag) = (Target::new(2 * MIB), pinned_memory(4096, 0).as_mut_ptr().cast::<u32>());
    let mappings = files.each_ref().map(|file| file.map());
    settle();
    for mapped in mappings.repeat(3) {
        target.check(mapped, &files[0].bytes);
        thread::sleep(Duration::from_millis(10));
    }
    mappings.iter().for_each(|mapped| _ = libc::munmap(mapped.as_ptr() as _, mapped.len()));
    let config = CUlaunchConfig { hStream: non_blocking_stream(), ..Default::default() };
    for round in 0.. {
        if round % 256 == 0 && files.iter().all(|file| file.mappings() == 0) {
            break;
        }
        flag.write_volatile(0);
        let (kernel, mut arguments) = (c"wait".as_ptr() as CUfunction, [&raw const flag as *mut _]);
        call!(cuLaunchKernelEx(&config, kernel, arguments.as_mut_ptr(), ptr::null_mut())).unwrap();
        target.upload(&[1; 4]);
        flag.write_volatile(1);
        call!(cuCtxSynchronize()).unwrap();
    }
}

unsafe fn an_impossible_allocation_unpins_nothing() {
    let (file, target, gate) = (DataFile::new(1, LARGE), Target::new(LARGE), Gate::new());
    let mapped = file.map();
    target.warm_up(mapped, &file.bytes);
    gate.hold(non_blocking_stream());
    show("device", call!(cuMemAlloc_v2(&mut 0, 1 << 60)));
    show("host", call!(cuMemHostAlloc(&mut ptr::null_mut(), 1 << 60, 0)));
    gate.open();
    target.check(mapped, &file.bytes);
}

unsafe fn a_stalled_gpu_when_memory_runs_short() {
    let (memory, file) = (FakeMemory::new(900), DataFile::new(1, LARGE));
    let (target, gate) = (Target::new(LARGE), Gate::new());
    target.warm_up(file.map(), &file.bytes);
    gate.hold(non_blocking_stream());
    memory.set(400);
    wait_for_a_check();
    gate.hold(target.stream);
    gate.open();
    wait_until(|| file.mappings() == 1);
}

/// Only the part that it uploads is in the page cache, since the rest of the file is a hole.
unsafe fn a_file_that_is_not_cached() {
    let (mut file, target) = (DataFile::new(1, 3 * MIB), Target::new(3 * MIB));
    file.open_for_writing().set_len(32 * MIB as u64).unwrap();
    file.bytes.resize(32 * MIB, 0);
    let mapped = file.map();
    libc::madvise(mapped.as_ptr() as _, mapped.len(), libc::MADV_RANDOM);
    target.warm_up(&mapped[..3 * MIB], &file.bytes[..3 * MIB]);
}

/// Stands in for `/proc/meminfo`, in this process alone. The machine seems to have 4 GiB.
struct FakeMemory(tempfile::NamedTempFile);

impl FakeMemory {
    unsafe fn new(available_mib: usize) -> Self {
        let fake = Self(tempfile::NamedTempFile::new().unwrap());
        fake.set(available_mib);
        mount_privately(fake.0.path(), "/proc/meminfo".as_ref(), None);
        fake
    }

    fn set(&self, available_mib: usize) {
        let available = available_mib << 10;
        let text = format!("MemTotal: 4194304 kB\nMemAvailable: {available:8} kB\nMapped: 0 kB\n");
        self.0.as_file().write_all_at(text.as_bytes(), 0).unwrap();
    }
}

unsafe fn little_free_memory() {
    let (_memory, file) = (FakeMemory::new(820), DataFile::new(1, LARGE));
    Target::new(LARGE).warm_up(file.map(), &file.bytes);
}

unsafe fn a_file_larger_than_memory() {
    let (_memory, file) = (FakeMemory::new(3000), DataFile::new(1, 32 * MIB));
    let writer = file.open_for_writing();
    writer.set_len(3001 * MIB as u64).unwrap();
    let mapped =
        map(&fs::File::open(&file.path).unwrap(), 0, 3001 * MIB, libc::MAP_SHARED, ptr::null());
    Target::new(LARGE).warm_up(&mapped[..LARGE], &file.bytes[..LARGE]);
}

unsafe fn memory_runs_short() {
    let (memory, file) = (FakeMemory::new(900), DataFile::new(1, LARGE));
    let (mapped, target) = (file.map(), Target::new(LARGE));
    target.warm_up(mapped, &file.bytes);
    assert_eq!(file.mappings() > 1, under_busway());
    memory.set(400);
    wait_until(|| file.mappings() == 1);
    memory.set(900);
    target.warm_up(mapped, &file.bytes);
}

unsafe fn pinning_a_file_is_refused() {
    let file = DataFile::new(1, 20 * MIB);
    Target::new(20 * MIB).warm_up(file.map(), &file.bytes);
    assert_eq!(file.mappings(), 1);
}

unsafe fn the_program_needs_capped_pinned_memory() {
    let file = DataFile::new(1, 20 * MIB);
    Target::new(20 * MIB).warm_up(file.map(), &file.bytes);
    pinned_memory(36 * MIB, 0).fill(1);
}
