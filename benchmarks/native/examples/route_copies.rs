//! Mapped files, runs of short copies, 2D and 3D copies and pinned allocations, for `routes.py`.
//!
//! A case is `[direct-]KIND[,OPTION[=NUMBER]]...`. With `direct-`, it calls the driver past busway's hooks.

// It makes raw driver calls throughout, on buffers that outlive them.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::{
    cell::LazyCell,
    collections::HashMap,
    env,
    ffi::{c_uint, c_void},
    fs::{self, File},
    hint::black_box,
    mem,
    os::fd::AsRawFd,
    ptr, thread,
    time::Duration,
};

use busway::cuda::{
    Device, DeviceBuffer, PinnedBuffer, PrimaryContext, Stream,
    sys::{CUDA_MEMCPY3D, CUmemorytype, CUstream},
};
use native_benchmarks::{driver_function, serve, timed};

/// Copies pick from this much host memory, so that they seldom find their bytes in cache.
const HOST_BYTES: usize = 1 << 30;

struct Driver {
    up: unsafe extern "C" fn(u64, u64, usize, CUstream) -> u32,
    down: unsafe extern "C" fn(u64, u64, usize, CUstream) -> u32,
    strided: unsafe extern "C" fn(&CUDA_MEMCPY3D, CUstream) -> u32,
    allocate: unsafe extern "C" fn(&mut *mut c_void, usize, c_uint) -> u32,
    free: unsafe extern "C" fn(*mut c_void) -> u32,
}

impl Driver {
    fn new(is_direct: bool) -> Self {
        unsafe {
            Self {
                up: driver_function(c"cuMemcpyHtoDAsync_v2", is_direct),
                down: driver_function(c"cuMemcpyDtoHAsync_v2", is_direct),
                strided: driver_function(c"cuMemcpy3DAsync_v2", is_direct),
                allocate: driver_function(c"cuMemHostAlloc", is_direct),
                free: driver_function(c"cuMemFreeHost", is_direct),
            }
        }
    }
}

struct Options<'a>(HashMap<&'a str, usize>);

impl<'a> Options<'a> {
    fn parse(text: &'a str) -> Self {
        let option = |text: &'a str| {
            text.split_once('=').map_or((text, 1), |(name, value)| (name, value.parse().unwrap()))
        };
        Self(text.split(',').map(option).collect())
    }

    fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    fn number(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or(1)
    }
}

/// The address of a read-only mapping of the file that the program's argument names.
fn map_file(flags: i32) -> u64 {
    let file = File::open(env::args().nth(1).expect("a file")).unwrap();
    let flags = flags | libc::MAP_POPULATE;
    let start = unsafe {
        libc::mmap(ptr::null_mut(), HOST_BYTES, libc::PROT_READ, flags, file.as_raw_fd(), 0)
    };
    assert!(start != libc::MAP_FAILED && file.metadata().unwrap().len() >= HOST_BYTES as u64);
    start as u64
}

/// Rows of `width` bytes with gaps on both sides, in slices of `height` rows if that is over one.
fn shape(host: u64, device: u64, len: usize, options: &Options<'_>) -> CUDA_MEMCPY3D {
    let (width, slice) = (options.number("width"), options.number("height"));
    let height = if slice > 1 { slice } else { len / width };
    let sides = [
        (CUmemorytype::CU_MEMORYTYPE_HOST, host, 2 * width),
        (CUmemorytype::CU_MEMORYTYPE_DEVICE, device, (width + 1).next_multiple_of(512)),
    ];
    let [from, to] = if options.has("down") { [sides[1], sides[0]] } else { sides };
    let mut shape = CUDA_MEMCPY3D::default();
    (shape.srcMemoryType, shape.srcDevice, shape.srcPitch) = from;
    (shape.dstMemoryType, shape.dstDevice, shape.dstPitch) = to;
    (shape.srcHost, shape.dstHost) = (from.1 as _, to.1 as _);
    (shape.srcHeight, shape.dstHeight) = (height + 1, height + 1);
    (shape.WidthInBytes, shape.Height, shape.Depth) = (width, height, len / width / height);
    shape
}

/// Leaves an OpenMP thread spinning on every other core, as a parallel loop does.
fn parallel_region() {
    type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
    extern "C" fn work(_: *mut c_void) {
        (0..200_000).for_each(|step| _ = black_box(step));
    }
    unsafe {
        let library = libc::dlopen(c"libgomp.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "libgomp is not installed");
        let parallel: Parallel = mem::transmute(libc::dlsym(library, c"GOMP_parallel".as_ptr()));
        parallel(work, ptr::null_mut(), 0, 0);
    }
}

fn main() -> busway::cuda::Result<()> {
    let context = PrimaryContext::retain(Device::get(0)?)?;
    let _current = context.enter()?;
    let (buffer, stream) = (DeviceBuffer::new(&context, HOST_BYTES)?, Stream::new(&context)?);
    let (device, stream) = (buffer.ptr(), stream.handle());
    let pageable = LazyCell::new(|| vec![1u8; HOST_BYTES].leak().as_mut_ptr() as u64);
    let pinned = LazyCell::new(|| PinnedBuffer::new(&context, HOST_BYTES).unwrap());
    let shared = LazyCell::new(|| map_file(libc::MAP_SHARED));
    let private = LazyCell::new(|| map_file(libc::MAP_PRIVATE));
    let drivers = [false, true].map(Driver::new);

    serve(|case, len| {
        let (driver, case) =
            case.strip_prefix("direct-").map_or((&drivers[0], case), |case| (&drivers[1], case));
        let options = Options::parse(case);
        if options.has("allocate") {
            let mut start = ptr::null_mut();
            let time = timed(|| assert_eq!(unsafe { (driver.allocate)(&mut start, len, 0) }, 0));
            let time_to_free = timed(|| assert_eq!(unsafe { (driver.free)(start) }, 0));
            return if options.has("free") { time_to_free } else { time };
        }
        let host = match () {
            () if options.has("pinned") => pinned.as_ptr() as u64,
            () if options.has("shared") => *shared,
            () if options.has("private") => *private,
            () => *pageable,
        };
        // A writer keeps busway from taking a lease.
        let open = || fs::OpenOptions::new().write(true).open(env::args().nth(1).unwrap()).unwrap();
        let _writer = options.has("writer").then(open);
        let copy = || unsafe {
            let places = if options.has("cached") { 1 } else { HOST_BYTES / len };
            let (flat, stream) = (host + (fastrand::usize(..places) * len) as u64, stream.as_raw());
            match () {
                () if options.has("width") => {
                    (driver.strided)(&shape(host, device, len, &options), stream)
                }
                () if options.has("down") => (driver.down)(flat, device, len, stream),
                () => (driver.up)(device, flat, len, stream),
            }
        };
        let (count, repeats, waits) =
            (options.number("run"), options.number("repeats"), options.has("waits"));
        let run = |_| {
            if options.has("paused") {
                thread::sleep(Duration::from_millis(1));
            }
            if options.has("openmp") {
                parallel_region();
            }
            timed(|| {
                for index in 0..count {
                    assert_eq!(copy(), 0);
                    if waits || index + 1 == count {
                        stream.synchronize().unwrap();
                    }
                }
            })
        };
        (0..repeats).map(run).sum::<Duration>() / (repeats * count) as u32
    });
    Ok(())
}
