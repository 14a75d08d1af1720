//! The hooks of `memcpy`, `memmove` and `memset`, for copies to and from pinned memory.

use std::{
    hint::black_box,
    sync::atomic::{AtomicPtr, Ordering::SeqCst},
};

use crate::{
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(copies_in_and_out_of_pinned_memory, "host_copies" = 9).verified(),
    rule!(other_host_copies_are_left_alone, "host_copies" = 0),
    rule!(pinned_ranges_are_forgotten_when_freed, "host_copies" = 2),
    rule!(freed_and_io_memory_are_left_alone, "host_copies" = 0).on_test_driver(),
    rule!(a_forked_child_copies_alone, "host_copies" = 1).on_test_driver(),
    rule!(copies_in_callbacks_and_signal_handlers, "host_copies" = 2),
    rule!(fresh_staging_buffers_are_zeroed_in_parallel, "host_fills" = 1).verified(),
];

/// The C library's functions, called by name as the compiler might not.
unsafe fn memcpy(to: &mut [u8], from: &[u8]) {
    let to = to[..from.len()].as_mut_ptr().cast();
    assert_eq!(
        black_box(libc::memcpy as unsafe extern "C" fn(_, _, _) -> _)(
            to,
            from.as_ptr().cast(),
            from.len()
        ),
        to
    );
}

unsafe fn memmove(to: *mut u8, from: *const u8, len: usize) {
    assert_eq!(
        black_box(libc::memmove as unsafe extern "C" fn(_, _, _) -> _)(to.cast(), from.cast(), len),
        to.cast()
    );
}

unsafe fn memset(to: &mut [u8], byte: u8) {
    black_box(libc::memset as unsafe extern "C" fn(_, _, _) -> _)(
        to.as_mut_ptr().cast(),
        byte.into(),
        to.len(),
    );
    assert!(to.iter().all(|&actual| actual == byte));
}

unsafe fn registered_memory(len: usize) -> &'static mut [u8] {
    let memory = mapped_memory(len);
    call!(cuMemHostRegister_v2(memory.as_mut_ptr().cast(), memory.len(), 0)).unwrap();
    memory
}

unsafe fn copies_in_and_out_of_pinned_memory() {
    const LEN: usize = 36 * MIB + 5;
    start();
    let device = device_memory(LEN);
    let allocated: *mut libc::c_void = query!(|out| cuMemAllocHost_v2(out, LEN + 9)).unwrap();
    let allocated = std::slice::from_raw_parts_mut(allocated.cast(), LEN + 9);
    for (seed, pinned) in
        [pinned_memory(LEN + 9, 0), allocated, registered_memory(LEN + 9)].into_iter().enumerate()
    {
        let (bytes, pinned) = (noise(seed as u64, LEN), &mut pinned[9..][..LEN]);
        memcpy(pinned, &bytes);
        upload(device, pinned, LEGACY).unwrap();
        assert_holds(device, &bytes, LEGACY);
        let (mut fresh, mut touched) = (vec![0; LEN], vec![1; LEN]);
        memcpy(&mut fresh, pinned);
        memmove(touched.as_mut_ptr(), pinned.as_ptr(), LEN);
        assert!(fresh == bytes && touched == bytes);
    }
}

unsafe fn other_host_copies_are_left_alone() {
    start();
    let (bytes, pinned) = (noise(1, LARGE), pinned_memory(LARGE + 1, 0));
    memcpy(&mut vec![0; LARGE], &bytes);
    bytes.chunks(MIB).zip(pinned.chunks_mut(MIB)).for_each(|(from, to)| memcpy(to, from));

    let start = pinned.as_mut_ptr();
    memmove(start.add(1), start, LARGE);
    assert!(pinned[1..] == bytes);
    memmove(start, start.add(1), LARGE);
    assert!(pinned[..LARGE] == bytes);

    let write_combined = pinned_memory(LARGE, CU_MEMHOSTALLOC_WRITECOMBINED);
    memcpy(write_combined, &bytes);
    memcpy(write_combined, &pinned[..LARGE]);
}

unsafe fn pinned_ranges_are_forgotten_when_freed() {
    start();
    let bytes = noise(1, LARGE);
    let unregistered = registered_memory(LARGE);
    memcpy(unregistered, &bytes);
    call!(cuMemHostUnregister(unregistered.as_mut_ptr().cast())).unwrap();
    memcpy(unregistered, &bytes);

    let survivor = registered_memory(LARGE);
    let context = query!(|out| cuCtxCreate_v2(out, 0, 0)).unwrap();
    let ended = registered_memory(LARGE);
    call!(cuCtxDestroy_v2(context)).unwrap();
    memcpy(ended, &bytes);
    memcpy(survivor, &bytes);
}

unsafe fn freed_and_io_memory_are_left_alone() {
    start();
    let (bytes, io, freed) = (noise(1, LARGE), mapped_memory(LARGE), pinned_memory(LARGE, 0));
    call!(cuMemHostRegister_v2(io.as_mut_ptr().cast(), io.len(), CU_MEMHOSTREGISTER_IOMEMORY))
        .unwrap();
    memcpy(io, &bytes);

    let address = freed.as_mut_ptr().cast();
    call!(cuMemFreeHost(address)).unwrap();
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
    assert_eq!(
        libc::mmap(address, LARGE, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0),
        address
    );
    memcpy(freed, &bytes);
}

unsafe fn a_forked_child_copies_alone() {
    start();
    let (bytes, pinned) = (noise(1, LARGE), pinned_memory(LARGE, 0));
    in_forked_child(|| {
        memcpy(pinned, &bytes);
        assert!(*pinned == bytes);
    });
    memcpy(pinned, &bytes);
}

unsafe fn copies_in_callbacks_and_signal_handlers() {
    static PINNED: AtomicPtr<u8> = AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn copy_first_half_to_second(_signal: i32) {
        unsafe { memmove(PINNED.load(SeqCst).add(LARGE), PINNED.load(SeqCst), LARGE) };
    }
    start();
    let pinned = pinned_memory(2 * LARGE, 0);
    PINNED.store(pinned.as_mut_ptr(), SeqCst);

    fastrand::fill(&mut pinned[..LARGE]);
    on_stream(LEGACY, || copy_first_half_to_second(0));
    call!(cuCtxSynchronize()).unwrap();
    assert!(pinned[..LARGE] == pinned[LARGE..]);

    fastrand::fill(&mut pinned[..LARGE]);
    libc::signal(libc::SIGUSR1, copy_first_half_to_second as *const () as usize);
    libc::raise(libc::SIGUSR1);
    assert!(black_box(&pinned)[..LARGE] == pinned[LARGE..]);
}

unsafe fn fresh_staging_buffers_are_zeroed_in_parallel() {
    const LEN: usize = 40 * MIB;
    start();
    memset(&mut vec![0; LEN], 1);
    memset(pinned_memory(LEN, 0), 2);
    memset(&mut vec![0; 2 * LEN], 3);
    memset(&mut vec![0; 2 * LEN][..LEN], 4);
    let mut whole = vec![0; LEN];
    memset(&mut whole, 5);
    memset(&mut whole, 6);
}
