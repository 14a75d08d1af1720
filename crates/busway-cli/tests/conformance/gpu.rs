//! What the programs share: short ways to make ordinary CUDA calls.

use std::{
    env,
    ffi::c_void,
    ptr, slice,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    thread,
    time::Duration,
};

pub use busway_cuda::{call, query, sys::*};
pub use test_support::{MIB, noise};

/// Long enough to be taken over with only two cores, and not a round number.
pub const LARGE: usize = 6 * MIB + 13;
/// The longest copy that busway never takes over.
pub const SMALL: usize = MIB / 4 - 1;
pub const LEGACY: CUstream = ptr::null_mut();
pub const PER_THREAD: CUstream = ptr::without_provenance_mut(2);

/// Whether this run has busway preloaded, for checks of its own threads and mappings.
pub fn under_busway() -> bool {
    env::var_os("LD_PRELOAD").is_some()
}

/// Makes a GPU's primary context current on this thread.
pub unsafe fn start_on(device: i32) -> CUcontext {
    call!(cuInit(0)).unwrap();
    let context = query!(|out| cuDevicePrimaryCtxRetain(out, device)).unwrap();
    call!(cuCtxSetCurrent(context)).unwrap();
    context
}

pub unsafe fn start() -> CUcontext {
    start_on(0)
}

pub unsafe fn device_memory(len: usize) -> u64 {
    query!(|out| cuMemAlloc_v2(out, len)).unwrap()
}

pub unsafe fn pinned_memory(len: usize, flags: u32) -> &'static mut [u8] {
    let start: *mut c_void = query!(|out| cuMemHostAlloc(out, len, flags)).unwrap();
    slice::from_raw_parts_mut(start.cast(), len)
}

/// Fresh pages between two inaccessible ones, so that the kernel merges them with nothing.
pub unsafe fn mapped_memory(len: usize) -> &'static mut [u8] {
    let len = len.next_multiple_of(4096);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let start = libc::mmap(ptr::null_mut(), len + 8192, libc::PROT_NONE, flags, -1, 0).add(4096);
    assert_eq!(libc::mprotect(start, len, libc::PROT_READ | libc::PROT_WRITE), 0);
    slice::from_raw_parts_mut(start.cast(), len)
}

pub unsafe fn blocking_stream() -> CUstream {
    query!(|out| cuStreamCreate(out, 0)).unwrap()
}

pub unsafe fn non_blocking_stream() -> CUstream {
    query!(|out| cuStreamCreate(out, 1)).unwrap()
}

pub unsafe fn upload(device: u64, bytes: &[u8], stream: CUstream) -> busway_cuda::Result<()> {
    call!(cuMemcpyHtoDAsync_v2(device, bytes.as_ptr().cast(), bytes.len(), stream))
}

pub unsafe fn download(bytes: &mut [u8], device: u64, stream: CUstream) -> busway_cuda::Result<()> {
    call!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), device, bytes.len(), stream))
}

/// Asserts what the device holds, reading it in copies too small for busway.
#[track_caller]
pub unsafe fn assert_holds(device: u64, expected: &[u8], stream: CUstream) {
    let mut actual = vec![0; SMALL];
    for (index, expected) in expected.chunks(SMALL).enumerate() {
        let actual = &mut actual[..expected.len()];
        download(actual, device + (index * SMALL) as u64, stream).unwrap();
        assert!(actual == expected, "the device holds other bytes after {}", index * SMALL);
    }
}

/// One checked upload and one checked download.
#[track_caller]
pub unsafe fn round_trip(seed: u64, len: usize, stream: CUstream) {
    let (bytes, device, mut returned) = (noise(seed, len), device_memory(len), vec![1; len]);
    upload(device, &bytes, stream).unwrap();
    assert_holds(device, &bytes, stream);
    download(&mut returned, device, stream).unwrap();
    assert!(returned == bytes);
    call!(cuMemFree_v2(device)).unwrap();
}

/// Prints a call's result, for comparison with the other run.
pub fn show(what: &str, result: busway_cuda::Result<()>) {
    println!("{what}: {}", result.err().map_or(0, |error| error.code().unwrap().0));
}

pub fn pause() {
    thread::sleep(Duration::from_millis(50));
}

/// Waits for something that one of busway's threads does in its own time.
#[track_caller]
pub fn wait_until(condition: impl Fn() -> bool) {
    assert!((0..400).any(|_| condition() || (pause(), false).1), "it did not happen in 20 s");
}

pub unsafe fn begin_capture(stream: CUstream) {
    call!(cuStreamBeginCapture_v2(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL))
        .unwrap();
}

/// Runs `work` in stream order, on a thread of the driver's.
pub unsafe fn on_stream(stream: CUstream, work: impl FnOnce() + 'static) {
    unsafe extern "C" fn run(work: *mut c_void) {
        Box::from_raw(work.cast::<Box<dyn FnOnce()>>())();
    }
    let work: Box<Box<dyn FnOnce()>> = Box::new(Box::new(work));
    call!(cuLaunchHostFunc(stream, Some(run), Box::into_raw(work).cast())).unwrap();
}

/// Holds streams back until the host opens it, as wait-values and NCCL do.
#[derive(Clone, Copy)]
pub struct Gate(&'static AtomicU32);

impl Gate {
    pub unsafe fn new() -> Self {
        let flag = pinned_memory(4096, CU_MEMHOSTALLOC_DEVICEMAP);
        flag.fill(0);
        Self(AtomicU32::from_ptr(flag.as_mut_ptr().cast()))
    }

    pub unsafe fn hold(self, stream: CUstream) {
        call!(cuStreamWaitValue32_v2(stream, self.0.as_ptr() as u64, 1, 0)).unwrap();
    }

    pub fn open(self) {
        self.0.store(1, SeqCst);
    }
}

pub unsafe fn in_forked_child(work: impl FnOnce()) {
    let child = libc::fork();
    if child == 0 {
        work();
        libc::_exit(0);
    }
    let mut status = -1;
    libc::waitpid(child, &mut status, 0);
    assert_eq!(status, 0);
}
