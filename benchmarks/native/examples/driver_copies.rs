//! Plain driver copies of any size, and the floors that they are held against.
//!
//! A case named `direct-CASE` calls the driver past busway's hooks. Two processes differ by several
//! percent whatever they run, so only turns within one can show a smaller cost.

use std::{env, ffi::c_void, hint::black_box, iter, ptr, sync::Mutex, thread, time::Duration};

use busway::{
    Workers,
    cuda::{Device, DeviceBuffer, PinnedBuffer, PrimaryContext, StreamRef},
};
use native_benchmarks::{driver_function, serve, timed};

/// Copies pick from this much host memory, so that they seldom find their bytes in cache.
const HOST_BYTES: usize = 1 << 30;
const PINNED_BYTES: usize = 256 << 20;
/// Short copies are repeated until they have moved this much (or the program's argument), or
/// this many times.
const SAMPLE_BYTES: usize = 4 << 20;
const MAX_REPEATS: usize = 50;

type CopyFunction = unsafe extern "C" fn(u64, u64, usize, *mut c_void) -> u32;

struct Copies {
    up: CopyFunction,
    down: CopyFunction,
}

impl Copies {
    fn new(is_direct: bool) -> Self {
        let names = [c"cuMemcpyHtoDAsync_v2", c"cuMemcpyDtoHAsync_v2"];
        // SAFETY: both functions have this type.
        let [up, down] = names.map(|name| unsafe { driver_function(name, is_direct) });
        Self { up, down }
    }

    fn upload(&self, to: &DeviceBuffer<'_>, from: &[u8]) {
        Self::finish(self.up, to.ptr(), from.as_ptr() as u64, from.len());
    }

    fn download(&self, to: &mut [u8], from: &DeviceBuffer<'_>) {
        Self::finish(self.down, to.as_mut_ptr() as u64, from.ptr(), to.len());
    }

    fn finish(copy: CopyFunction, to: u64, from: u64, len: usize) {
        // SAFETY: no host slice here is longer than the device buffer, and we wait for the copy.
        assert_eq!(unsafe { copy(to, from, len, ptr::null_mut()) }, 0);
        StreamRef::LEGACY.synchronize().unwrap();
    }
}

fn main() -> busway::cuda::Result<()> {
    let device = Device::get(0)?;
    let context = PrimaryContext::retain(device)?;
    let _current = context.enter()?;
    let mut buffer = DeviceBuffer::new(&context, HOST_BYTES)?;
    let mut pinned = None;
    let mut host = vec![0; HOST_BYTES];
    fastrand::fill(&mut host);
    buffer.write(&host)?;
    let sample_bytes =
        env::args().nth(1).map_or(SAMPLE_BYTES, |bytes| bytes.parse().expect("a size"));

    let (usual, direct) = (Copies::new(false), Copies::new(true));

    serve(|case, len| {
        let (copies, case) =
            case.strip_prefix("direct-").map_or((&usual, case), |case| (&direct, case));
        let upload = |source: &[u8]| copies.upload(&buffer, source);
        let download = |destination: &mut [u8]| copies.download(destination, &buffer);
        // Takes the GPU back from the other process before the clock starts.
        buffer.read(&mut [0]).unwrap();
        let repeats = (sample_bytes / len).clamp(1, MAX_REPEATS);
        let one_copy = |_| {
            let host = &mut host[fastrand::usize(..HOST_BYTES / len) * len..][..len];
            match case {
                "up" => timed(|| upload(host)),
                "paused-up" => {
                    thread::sleep(Duration::from_millis(3));
                    timed(|| upload(host))
                }
                "down" => timed(|| download(host)),
                "fresh-down" => {
                    // SAFETY: sets a threshold, so that every large allocation is a new mapping.
                    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
                    let mut fresh = vec![0; len];
                    timed(|| download(&mut fresh))
                }
                "clear-pages" => clear_pages(len, Workers::near(device).threads()),
                floor => {
                    let pinned = pinned
                        .get_or_insert_with(|| PinnedBuffer::new(&context, PINNED_BYTES).unwrap());
                    let (pinned, workers) = (&mut pinned[..len], Workers::near(device));
                    match floor {
                        "pinned-up" => timed(|| upload(pinned)),
                        "pinned-down" => timed(|| download(pinned)),
                        "host-copy" => timed(|| {
                            // SAFETY: both slices hold `len` bytes.
                            let was_copied = unsafe {
                                workers.try_copy(pinned.as_mut_ptr(), host.as_ptr(), len)
                            };
                            assert!(was_copied);
                        }),
                        _ => panic!("no case is called {case}"),
                    }
                }
            }
        };
        (0..repeats).map(one_copy).sum::<Duration>() / repeats as u32
    });
    Ok(())
}

/// How long the kernel alone takes to give a download its pages: huge ones, on every thread.
fn clear_pages(len: usize, threads: usize) -> Duration {
    const HUGE_PAGE: usize = 2 << 20;
    let mut fresh = vec![0u8; len + HUGE_PAGE];
    let skip = fresh.as_ptr().align_offset(HUGE_PAGE);
    let fresh = &mut fresh[skip..][..len];
    // SAFETY: the advice changes no contents.
    unsafe { libc::madvise(fresh.as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    let pages = Mutex::new(fresh.chunks_mut(HUGE_PAGE));
    let next_page = || pages.lock().unwrap().next();
    let touch_pages = || iter::from_fn(next_page).for_each(|page| *black_box(&mut page[0]) = 1);
    timed(|| thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(touch_pages)))))
}
