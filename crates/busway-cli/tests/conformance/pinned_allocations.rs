//! The pinned memory that busway allocates cannot be told from the driver's.

use std::{ffi::c_void, ptr, thread};

use busway::host::Area;

use crate::{
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(pinned_allocations_have_the_drivers_attributes, "pinned_allocations" = 5, "pinned" = 6),
    rule!(pinned_allocations_give_the_drivers_errors, "pinned_allocations" = 2),
    rule!(pinned_allocations_are_shared_with_a_child, "pinned_allocations" = 1),
    rule!(pinned_allocations_end_with_their_context, "pinned_allocations" = 3),
    rule!(pinned_allocations_and_a_capture, "pinned_allocations" >= 1),
    rule!(freeing_a_pinned_allocation_waits_for_its_copy, "pinned_allocations" = 1),
    rule!(registering_an_allocation_is_refused, "pinned_allocations" = 0).on_test_driver(),
];

const LEN: usize = 9 * MIB + 100;

unsafe fn allocate(flags: u32) -> *mut c_void {
    pinned_memory(LEN, flags).as_mut_ptr().cast()
}

fn is_mapped(start: *mut c_void) -> bool {
    Area::at(start as usize).is_some_and(|area| area.is_shared && area.is_writable)
}

unsafe fn describe(start: *mut c_void) {
    use CUpointer_attribute as Attribute;
    let inside = start.add(LEN - 1);
    let relative = |value: u64| match value.checked_sub(start as u64) {
        Some(offset) if offset < LEN as u64 => format!("start + {offset}"),
        _ => value.to_string(),
    };
    // These three identify a context or an allocation, and so differ between any two runs.
    let ids = [
        Attribute::CU_POINTER_ATTRIBUTE_CONTEXT,
        Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID,
    ];
    for mut attribute in (1..=21).map(CUpointer_attribute_enum).filter(|it| !ids.contains(it)) {
        let (mut one, mut many) = ([0u64; 4], [0u64; 4]);
        let result =
            call!(cuPointerGetAttribute(one.as_mut_ptr().cast(), attribute, inside as u64));
        show(&format!("attribute {} is {}", attribute.0, relative(one[0])), result);
        let result = call!(cuPointerGetAttributes(
            1,
            &mut attribute,
            &mut many.as_mut_ptr().cast(),
            inside as u64
        ));
        show(&format!("and {}", relative(many[0])), result);
    }
    let flags: u32 = query!(|out| cuMemHostGetFlags(out, inside)).unwrap();
    let on_device = query!(|out| cuMemHostGetDevicePointer_v2(out, inside, 0)).unwrap();
    let mut len = 0;
    let first = query!(|out| cuMemGetAddressRange_v2(out, &mut len, inside as u64)).unwrap();
    println!("flags {flags}, at {}, in {len} from {}", relative(on_device), relative(first));
}

unsafe fn pinned_allocations_have_the_drivers_attributes() {
    start();
    let device = device_memory(LEN);
    let plain = query!(|out| cuMemAllocHost_v2(out, LEN)).unwrap();
    let with_flags = [0, 1, 2, 3, CU_MEMHOSTALLOC_WRITECOMBINED].map(|flags| allocate(flags));
    for (seed, start) in with_flags.into_iter().chain([plain]).enumerate() {
        describe(start);
        let (memory, bytes) =
            (std::slice::from_raw_parts_mut(start.cast(), LEN), noise(seed as u64, LEN));
        memory.copy_from_slice(&bytes);
        upload(device, memory, LEGACY).unwrap();
        assert_holds(device, &bytes, LEGACY);
        call!(cuMemFreeHost(start)).unwrap();
        assert!(!is_mapped(start));
    }
}

unsafe fn pinned_allocations_give_the_drivers_errors() {
    let try_allocate =
        |what, len, flags| show(what, call!(cuMemHostAlloc(&mut ptr::null_mut(), len, flags)));
    try_allocate("before cuInit", LEN, 0);
    start();
    try_allocate("too large", 1 << 60, 0);
    let (first, second) = (allocate(0), allocate(0) as usize);
    show("register", call!(cuMemHostRegister_v2(first, LEN, 0)));
    show("register a part", call!(cuMemHostRegister_v2(first.add(8192), 4096, 0)));
    show("unregister", call!(cuMemHostUnregister(first)));
    show("unregister a part", call!(cuMemHostUnregister(first.add(8192))));
    show("free a part", call!(cuMemFreeHost(first.add(8192))));
    show("free as device memory", call!(cuMemFree_v2(first as u64)));
    show("free", call!(cuMemFreeHost(first)));
    show("free again", call!(cuMemFreeHost(first)));
    let without_context = move || {
        try_allocate("allocate with no context", LEN, 0);
        show("free with no context", call!(cuMemFreeHost(second as *mut c_void)));
    };
    thread::spawn(without_context).join().unwrap();
    show("free after that", call!(cuMemFreeHost(second as *mut c_void)));
}

unsafe fn pinned_allocations_are_shared_with_a_child() {
    start();
    let (device, memory) = (device_memory(LEN), pinned_memory(LEN, 0));
    memory.copy_from_slice(&noise(1, LEN));
    in_forked_child(|| {
        assert!(*memory == noise(1, LEN));
        memory.copy_from_slice(&noise(2, LEN));
    });
    upload(device, memory, LEGACY).unwrap();
    assert_holds(device, &noise(2, LEN), LEGACY);
}

unsafe fn pinned_allocations_end_with_their_context() {
    start();
    let of_primary = allocate(0);
    let context = query!(|out| cuCtxCreate_v2(out, 0, 0)).unwrap();
    describe(of_primary);
    let (ends, is_freed) = (allocate(CU_MEMHOSTALLOC_PORTABLE), allocate(0));
    call!(cuCtxPopCurrent_v2(&mut ptr::null_mut())).unwrap();
    show("free from another context", call!(cuMemFreeHost(is_freed)));
    call!(cuCtxDestroy_v2(context)).unwrap();
    assert_eq!([of_primary, ends, is_freed].map(is_mapped), [true, false, false]);
    show("free after the context's end", call!(cuMemFreeHost(ends)));
    call!(cuDevicePrimaryCtxReset_v2(0)).unwrap();
    assert!(!is_mapped(of_primary));
}

unsafe fn pinned_allocations_and_a_capture() {
    start();
    let (stream, earlier) = (non_blocking_stream(), allocate(0));
    begin_capture(stream);
    show("allocate", call!(cuMemHostAlloc(&mut ptr::null_mut(), LEN, 0)));
    show("that capture", call!(cuStreamEndCapture(stream, &mut ptr::null_mut())));
    begin_capture(stream);
    show("free", call!(cuMemFreeHost(earlier)));
    show("that capture", call!(cuStreamEndCapture(stream, &mut ptr::null_mut())));
    show("free after it", call!(cuMemFreeHost(earlier)));
}

unsafe fn freeing_a_pinned_allocation_waits_for_its_copy() {
    start();
    let (device, memory, stream) =
        (device_memory(LEN), pinned_memory(LEN, 0), non_blocking_stream());
    memory.copy_from_slice(&noise(1, LEN));
    on_stream(stream, pause);
    upload(device, memory, stream).unwrap();
    call!(cuMemFreeHost(memory.as_mut_ptr().cast())).unwrap();
    assert_holds(device, &noise(1, LEN), stream);
}

unsafe fn registering_an_allocation_is_refused() {
    start();
    test_support::fail_calls(c"cuMemHostRegister", 0, 10);
    (0..3).for_each(|_| describe(allocate(0)));
    assert!(test_support::stop_failing() >= 9, "busway kept trying");
}
