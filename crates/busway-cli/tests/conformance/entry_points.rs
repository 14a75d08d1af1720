//! Every way to reach a copy function leads to busway, and gives the driver's bytes.

use std::{
    ffi::{CStr, CString, c_char, c_void},
    mem, ptr,
};

use test_support::driver_function;

use crate::{
    gpu::*,
    rule::{Rule, rule},
};

pub const RULES: &[Rule] = &[
    rule!(every_copy_by_dlsym, "uploads" = 8, "downloads" = 8, "processes" = 1),
    rule!(every_copy_by_proc_address, "uploads" = 8, "downloads" = 8, "processes" = 1),
    rule!(odd_sizes_and_alignments, "uploads" = 12, "downloads" = 12).verified(),
    rule!(errno_is_kept, "uploads" = 1, "downloads" = 1, "host_copies" = 1),
    rule!(batches, "uploads" = 4, "downloads" = 2, "batch" = 3, "pinned" = 1),
    rule!(copies_with_attributes, "uploads" = 1, "downloads" = 1, "batch" = 2)
        .only_if(has_cuda_13_2),
];

/// Blocking copies ignore the extra argument.
type CopyFunction = unsafe extern "C" fn(u64, u64, usize, CUstream) -> CUresult;

/// `find` gets a name without its suffixes, and whether the per-thread twin is wanted.
unsafe fn every_copy(find: impl Fn(&str, bool) -> CopyFunction) {
    start();
    let device = device_memory(LARGE);
    let pairs = [("HtoD", "DtoH"), ("HtoDAsync", "DtoHAsync"), ("", ""), ("Async", "Async")];
    for (seed, (up, down)) in pairs.into_iter().enumerate() {
        for (is_per_thread, stream) in [(false, LEGACY), (true, PER_THREAD)] {
            let [up, down] = [up, down].map(|kind| find(&format!("cuMemcpy{kind}"), is_per_thread));
            let (bytes, mut returned) =
                (noise(2 * seed as u64 + u64::from(is_per_thread), LARGE), vec![1; LARGE]);
            // A per-thread copy must not wait for another blocking stream, as a legacy one would.
            let gate = Gate::new();
            if is_per_thread {
                gate.hold(blocking_stream());
            }
            assert_eq!(up(device, bytes.as_ptr() as u64, LARGE, ptr::null_mut()).0, 0);
            assert_holds(device, &bytes, stream);
            assert_eq!(down(returned.as_mut_ptr() as u64, device, LARGE, ptr::null_mut()).0, 0);
            assert!(returned == bytes);
            gate.open();
        }
    }
}

unsafe fn every_copy_by_dlsym() {
    every_copy(|name, is_per_thread| {
        let version = if name.contains("to") { "_v2" } else { "" };
        let twin = [["", ""], ["_ptds", "_ptsz"]][usize::from(is_per_thread)]
            [usize::from(name.ends_with("Async"))];
        driver_function(&CString::new(format!("{name}{version}{twin}")).unwrap())
    });
}

unsafe fn every_copy_by_proc_address() {
    type Lookup =
        unsafe extern "C" fn(*const c_char, *mut *mut c_void, i32, u64, *mut c_void) -> CUresult;
    let ask = |lookup: Lookup, name: &CStr, version, flags| {
        let mut found = ptr::null_mut();
        let result = lookup(name.as_ptr(), &mut found, version, flags, ptr::null_mut());
        println!("{name:?} {version}: {}, found {}", result.0, !found.is_null());
        found
    };
    // Like the CUDA runtime, this calls it before `cuInit`, and looks up the function itself first.
    let first: Lookup = driver_function(c"cuGetProcAddress_v2");
    let lookup = mem::transmute::<*mut c_void, Lookup>(ask(first, c"cuGetProcAddress", 12000, 0));
    // The real driver crashes on this by itself.
    if !test_support::on_gpu() {
        assert_ne!(
            lookup(c"cuMemcpyHtoD".as_ptr(), ptr::null_mut(), 12000, 0, ptr::null_mut()).0,
            0
        );
    }
    ask(lookup, c"cuNoSuchFunction", 12000, 0);
    assert_ne!(
        ask(lookup, c"cuMemcpyHtoD", 2000, 0),
        ask(lookup, c"cuMemcpyHtoD", 12000, 0),
        "32-bit sizes"
    );
    every_copy(|name, is_per_thread| {
        let found =
            ask(lookup, &CString::new(name).unwrap(), 12000, if is_per_thread { 2 } else { 1 });
        mem::transmute::<*mut c_void, CopyFunction>(found)
    });
}

unsafe fn odd_sizes_and_alignments() {
    start();
    let bytes = noise(1, 71 * MIB);
    let device = device_memory(bytes.len());
    for len in [4 * MIB, 4 * MIB + 1, 32 * MIB - 1, 70 * MIB + 4097] {
        for (host_offset, device_offset) in [(0, 0), (1, 7), (4095, 64)] {
            let (source, device) = (&bytes[host_offset..][..len], device + device_offset);
            upload(device + len as u64, &[0x55], LEGACY).unwrap();
            upload(device, source, LEGACY).unwrap();
            assert_holds(device, &[source, &[0x55]].concat(), LEGACY);
            let mut returned = vec![0; host_offset + len + 1];
            download(&mut returned[host_offset..][..len], device, LEGACY).unwrap();
            assert!(returned == [&vec![0; host_offset], source, &[0]].concat());
        }
    }
}

unsafe fn errno_is_kept() {
    start();
    let (device, mut bytes) = (device_memory(LARGE), noise(1, LARGE));
    let pinned = pinned_memory(LARGE, 0);
    let mut errno_after = |what: &str, call: &mut dyn FnMut(&mut [u8])| {
        libc::__errno_location().write(libc::EDOM);
        call(&mut bytes);
        // The real driver may change it by itself.
        let errno = libc::__errno_location().read();
        assert!(errno == libc::EDOM || !under_busway(), "{what} set errno to {errno}");
    };
    errno_after("upload", &mut |bytes| upload(device, bytes, LEGACY).unwrap());
    errno_after("download", &mut |bytes| download(bytes, device, LEGACY).unwrap());
    errno_after("memcpy", &mut |bytes| std::hint::black_box(&mut *pinned).copy_from_slice(bytes));
}

unsafe fn batches() {
    use CUmemcpySrcAccessOrder as Order;
    start();
    let stream = non_blocking_stream();
    let batch = |mut to: [u64; 2],
                 mut from: [u64; 2],
                 mut lens: [usize; 2],
                 order,
                 stream,
                 has_failed_index: bool| {
        let mut attributes = CUmemcpyAttributes { srcAccessOrder: order, ..Default::default() };
        let (to, from, lens) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr());
        let mut failed_index = 77;
        let result = match has_failed_index {
            true => call!(cuMemcpyBatchAsync(
                to,
                from,
                lens,
                2,
                &mut attributes,
                &mut 0,
                1,
                &mut failed_index,
                stream
            )),
            false => {
                call!(cuMemcpyBatchAsync_v2(to, from, lens, 2, &mut attributes, &mut 0, 1, stream))
            }
        };
        show(&format!("batch, failed index {failed_index}"), result);
        call!(cuStreamSynchronize(stream)).unwrap();
    };
    let halves = |start: u64| [start, start + LARGE as u64];
    let (device, in_order) =
        (halves(device_memory(2 * LARGE)), Order::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);

    for (seed, has_failed_index) in [(1, true), (2, false)] {
        let bytes = noise(seed, 2 * LARGE);
        batch(
            device,
            halves(bytes.as_ptr() as u64),
            [LARGE; 2],
            in_order,
            stream,
            has_failed_index,
        );
        assert_holds(device[0], &bytes, stream);
    }
    for order in [Order::CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL, in_order] {
        let mut returned = vec![0; 2 * LARGE];
        batch(halves(returned.as_mut_ptr() as u64), device, [LARGE; 2], order, stream, false);
        assert!(returned == noise(2, 2 * LARGE));
    }
    let bytes = noise(3, 2 * LARGE);
    // Pinned memory is the reason for leaving this one, and not the mix of sizes.
    let pinned = pinned_memory(2 * LARGE, 0).as_ptr() as u64;
    batch(device, halves(pinned), [LARGE, 16], in_order, stream, false);
    batch(device, halves(bytes.as_ptr() as u64), [LARGE, 16], in_order, stream, false);
    batch(device, halves(bytes.as_ptr() as u64), [LARGE; 2], in_order, LEGACY, false);
    assert_holds(
        device[0],
        &[&bytes[..LARGE + 16], &noise(2, 2 * LARGE)[LARGE + 16..]].concat(),
        stream,
    );
}

fn has_cuda_13_2() -> bool {
    let has_function = |api: &Api| api.cuMemcpyWithAttributesAsync.is_some();
    !test_support::on_gpu() || busway_cuda::driver::load().is_ok_and(has_function)
}

unsafe fn copies_with_attributes() {
    use CUmemcpySrcAccessOrder as Order;
    start();
    let (device, stream) = (device_memory(LARGE), non_blocking_stream());
    let orders = [
        Order::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
        Order::CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL,
    ];
    for (seed, order) in orders.into_iter().enumerate() {
        let mut attributes = CUmemcpyAttributes { srcAccessOrder: order, ..Default::default() };
        let (bytes, mut returned) = (noise(seed as u64, LARGE), vec![0; LARGE]);
        for (to, from) in [(device, bytes.as_ptr() as u64), (returned.as_mut_ptr() as u64, device)]
        {
            call!(cuMemcpyWithAttributesAsync(to, from, LARGE, &mut attributes, stream)).unwrap();
            call!(cuStreamSynchronize(stream)).unwrap();
        }
        assert!(returned == bytes);
    }
}
