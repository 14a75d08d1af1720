//! Whatever is not certainly safe and faster stays with the driver, and the summary says why.

use std::{ptr, slice, thread};

use crate::{
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(small_copies, "small" >= 2, "uploads" = 0, "downloads" = 0),
    rule!(pinned_and_managed_memory, "pinned" = 2, "managed" = 2, "same-side" = 1, "uploads" = 0),
    rule!(partly_registered_ranges, "partly-pinned" = 2, "pinned" = 1, "uploads" = 1),
    rule!(bad_ranges, "bad-range" = 4, "uploads" = 1, "downloads" = 0),
    rule!(virtual_and_pooled_memory, "uploads" = 2, "bad-range" = 1),
    rule!(captured_copies, "capture" = 2, "uploads" = 0),
    rule!(copies_beside_a_capture, "uploads" = 2, "downloads" = 1),
    rule!(green_contexts, "green-context" = 2, "uploads" = 0),
    rule!(no_context, "uploads" = 0),
    rule!(integrated_gpu, "shared-memory" = 2, "host_copies" = 0)
        .with(&[("TEST_DRIVER_INTEGRATED", "1")])
        .on_test_driver(),
    rule!(one_core_a_rank, "one-core" = 2).with(&[("LOCAL_WORLD_SIZE", "4096")]),
    rule!(every_ring_in_use, "engine-busy" = 2, "uploads" = 4).on_test_driver(),
    rule!(driver_calls_of_busway_fail, "failure" >= 30, "uploads" >= 1, "downloads" >= 1)
        .on_test_driver(),
    rule!(pinning_is_refused, "failure" = 40, "uploads" = 0).on_test_driver(),
];

unsafe fn small_copies() {
    start();
    round_trip(1, MIB - 1, LEGACY);
    show("empty", call!(cuMemcpyHtoD_v2(0, ptr::null(), 0)));
}

unsafe fn pinned_and_managed_memory() {
    start();
    let (device, other, bytes) = (device_memory(LARGE), device_memory(LARGE), noise(1, LARGE));
    let managed: u64 = query!(|out| cuMemAllocManaged(out, LARGE, 1)).unwrap();
    let pinned = pinned_memory(LARGE, 0);
    upload(managed, &bytes, LEGACY).unwrap();
    upload(device, slice::from_raw_parts(managed as *const u8, LARGE), LEGACY).unwrap();
    call!(cuMemcpy(other, device, LARGE)).unwrap();
    download(pinned, other, LEGACY).unwrap();
    upload(device, pinned, LEGACY).unwrap();
    assert_holds(device, &bytes, LEGACY);
}

unsafe fn partly_registered_ranges() {
    start();
    let (device, host) = (device_memory(12 * MIB), mapped_memory(12 * MIB));
    host.copy_from_slice(&noise(1, 12 * MIB));
    let middle = host[4 * MIB..].as_mut_ptr().cast();
    call!(cuMemHostRegister_v2(middle, 4 * MIB, 0)).unwrap();
    show("middle", upload(device, host, LEGACY));
    show("end", upload(device, &host[..6 * MIB], LEGACY));
    show("start", upload(device, &host[6 * MIB..], LEGACY));
    assert_holds(device, host, LEGACY);
    call!(cuMemHostUnregister(middle)).unwrap();
    show("unregistered", upload(device, host, LEGACY));
}

unsafe fn bad_ranges() {
    start();
    let (device, freed, bytes) = (device_memory(LARGE), device_memory(LARGE), noise(1, LARGE));
    call!(cuMemFree_v2(freed)).unwrap();
    upload(device, &bytes, LEGACY).unwrap();
    let mut longer = vec![7; LARGE + 1];
    show("upload past the end", upload(device, &longer, LEGACY));
    show("download past the end", download(&mut longer, device, LEGACY));
    show("freed", upload(freed, &bytes, LEGACY));
    show("null source", call!(cuMemcpyHtoD_v2(device, ptr::null(), LARGE)));
    assert_holds(device, &bytes, LEGACY);
    assert!(longer.iter().all(|&byte| byte == 7));
}

/// As PyTorch's expandable segments and `cudaMallocAsync` make them.
unsafe fn virtual_and_pooled_memory() {
    const MAPPING: usize = 4 * MIB;
    start();
    let location = CUmemLocation {
        type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        ..Default::default()
    };
    let type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    let properties = CUmemAllocationProp { type_, location, ..Default::default() };
    let access =
        CUmemAccessDesc { location, flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
    let reserved: u64 = query!(|out| cuMemAddressReserve(out, 8 * MAPPING, 0, 0, 0)).unwrap();
    for start in [0, 1, 2, 4].map(|index| reserved + (index * MAPPING) as u64) {
        let handle = query!(|out| cuMemCreate(out, MAPPING, &properties, 0)).unwrap();
        call!(cuMemMap(start, MAPPING, 0, handle, 0)).unwrap();
        call!(cuMemSetAccess(start, MAPPING, &access, 1)).unwrap();
    }
    let bytes = noise(1, 3 * MAPPING - 5);
    upload(reserved + 5, &bytes, LEGACY).unwrap();
    show("over a hole", upload(reserved, &noise(2, 5 * MAPPING), LEGACY));
    assert_holds(reserved + 5, &bytes, LEGACY);

    let stream = non_blocking_stream();
    on_stream(stream, pause);
    let pooled = query!(|out| cuMemAllocAsync(out, bytes.len(), stream)).unwrap();
    upload(pooled, &bytes, stream).unwrap();
    assert_holds(pooled, &bytes, stream);
}

unsafe fn captured_copies() {
    start();
    let (device, mut bytes, stream) = (device_memory(LARGE), vec![0; LARGE], blocking_stream());
    begin_capture(stream);
    upload(device, &bytes, stream).unwrap();
    let graph = query!(|out| cuStreamEndCapture(stream, out)).unwrap();
    let graph = query!(|out| cuGraphInstantiateWithFlags(out, graph, 0)).unwrap();
    for seed in 0..2 {
        bytes.copy_from_slice(&noise(seed, LARGE));
        call!(cuGraphLaunch(graph, stream)).unwrap();
        assert_holds(device, &bytes, stream);
    }

    begin_capture(stream);
    show("legacy stream during a capture", upload(device, &bytes, LEGACY));
    show("that capture", call!(cuStreamEndCapture(stream, &mut ptr::null_mut())));
}

/// The first copy also pins the ring, which a global capture forbids to threads in the default mode.
unsafe fn copies_beside_a_capture() {
    start();
    let (device, bytes) = (device_memory(LARGE), noise(1, LARGE));
    let (captured, other) = (non_blocking_stream(), non_blocking_stream() as usize);
    begin_capture(captured);
    show("from the capturing thread", upload(device, &bytes, other as CUstream));
    let beside = thread::spawn(move || {
        start();
        let mut returned = vec![0; LARGE];
        show("upload", upload(device, &bytes, other as CUstream));
        show("download", download(&mut returned, device, other as CUstream));
        assert!(returned == bytes);
    });
    beside.join().unwrap();
    call!(cuStreamEndCapture(captured, &mut ptr::null_mut())).unwrap();
}

unsafe fn green_contexts() {
    start();
    let mut resource =
        query!(|out| cuDeviceGetDevResource(0, out, CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM))
            .unwrap();
    let description = query!(|out| cuDevResourceGenerateDesc(out, &mut resource, 1)).unwrap();
    let green = query!(|out| cuGreenCtxCreate(out, description, 0, 1)).unwrap();
    round_trip(1, LARGE, query!(|out| cuGreenCtxStreamCreate(out, green, 1, 0)).unwrap());
}

unsafe fn no_context() {
    let bytes = noise(1, LARGE);
    show("before cuInit", upload(1 << 62, &bytes, LEGACY));
    start();
    let device = device_memory(LARGE);
    call!(cuCtxSetCurrent(ptr::null_mut())).unwrap();
    show("no context", upload(device, &bytes, LEGACY));
}

unsafe fn integrated_gpu() {
    start();
    round_trip(1, LARGE, LEGACY);
    std::hint::black_box(pinned_memory(LARGE, 0)).copy_from_slice(&noise(1, LARGE));
}

unsafe fn one_core_a_rank() {
    start();
    round_trip(1, LARGE, LEGACY);
}

unsafe fn every_ring_in_use() {
    start();
    test_support::hold_dmas(true);
    let upload_and_check = |seed| {
        start();
        let (device, bytes, stream) =
            (device_memory(LARGE), noise(seed, LARGE), non_blocking_stream());
        upload(device, &bytes, stream).unwrap();
        assert_holds(device, &bytes, stream);
    };
    thread::scope(|scope| {
        (0..6).for_each(|seed| drop(scope.spawn(move || upload_and_check(seed))));
        test_support::wait_for_held_dmas(6);
        test_support::hold_dmas(false);
    });
}

/// Each driver call that busway makes fails in turn, and the program never knows.
unsafe fn driver_calls_of_busway_fail() {
    start();
    let (device, mut returned) = (device_memory(LARGE), vec![1; LARGE]);
    let fail_call = |skip| _ = under_busway() && test_support::fail_calls(c"cu", skip, 1) > 0;
    for skip in (0..40).chain([u64::MAX]) {
        let bytes = noise(skip, LARGE);
        fail_call(skip);
        upload(device, &bytes, LEGACY).unwrap();
        fail_call(skip);
        download(&mut returned, device, LEGACY).unwrap();
        test_support::stop_failing();
        assert!(returned == bytes, "after a failure of call {skip}");
    }
}

unsafe fn pinning_is_refused() {
    start();
    test_support::fail_calls(c"cuMemHostRegister", 0, 1000);
    (0..20).for_each(|seed| round_trip(seed, 4 * MIB, LEGACY));
    assert!(test_support::stop_failing() > 1000 - 40, "busway kept trying");
}
