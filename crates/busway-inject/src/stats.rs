//! Counters that all of a command's processes share with `busway run`.
//!
//! They live in a memory file that `busway run` holds open, so they need no disk and survive a
//! process that is killed or calls `_exit`.

use std::{
    env, fs, io,
    os::fd::{AsRawFd, OwnedFd},
    process, ptr,
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, Ordering::*},
    time::{Duration, Instant},
};

use busway::{Bypass, Direction, in_place::NotInPlace};
use rustix::{
    fs::{MemfdFlags, SealFlags},
    mm::{self, MapFlags, ProtFlags},
    rand::GetRandomFlags,
};

/// Holds `PATH:NAME` of the memory file.
pub const VARIABLE: &str = "BUSWAY_TALLY";

#[repr(C, align(64))]
pub struct Counter {
    pub count: AtomicU64,
    pub bytes: AtomicU64,
    pub nanoseconds: AtomicU64,
}

impl Counter {
    #[inline]
    pub(crate) fn add(&self, bytes: usize) {
        self.count.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn add_timed(&self, bytes: usize, time: Duration) {
        self.add(bytes);
        self.nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    /// Times `attempt`, and counts it if it succeeds.
    pub(crate) fn count_if(&self, bytes: usize, attempt: impl FnOnce() -> bool) -> bool {
        let started = Instant::now();
        attempt().then(|| self.add_timed(bytes, started.elapsed())).is_some()
    }
}

/// It starts as all zeros.
#[repr(C)]
pub struct RunStats {
    pub uploads: Counter,
    pub downloads: Counter,
    pub file_uploads: Counter,
    pub copies_in_runs: Counter,
    pub strided_copies: Counter,
    pub pinned_allocations: Counter,
    /// `memcpy` and `memmove` into or out of pinned memory.
    pub host_copies: Counter,
    /// `memset` of a fresh buffer that a download will fill.
    pub host_fills: Counter,
    pub verified: Counter,
    pub mismatched: Counter,
    bypassed: [Counter; Bypass::ALL.len()],
    not_in_place: [Counter; NotInPlace::ALL.len()],
    /// Bytes of mapped files that have been pinned. A part that was unpinned and pinned again counts twice.
    pub pinned_file_bytes: AtomicU64,
    pub cuda_processes: AtomicU64,
    /// Look-ups of a copy function that the driver answered with one we do not know.
    pub unknown_entry_points: AtomicU64,
    /// The last error from `cuInit`, or zero.
    pub init_error: AtomicU32,
    verify: AtomicU32,
}

impl RunStats {
    pub fn bypassed(&self, reason: Bypass) -> &Counter {
        &self.bypassed[reason as usize]
    }

    pub fn not_in_place(&self, reason: NotInPlace) -> &Counter {
        &self.not_in_place[reason as usize]
    }

    pub(crate) fn note_pinned_file(&self, bytes: usize) {
        self.pinned_file_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub(crate) fn staged(&self, direction: Direction) -> &Counter {
        if direction == Direction::Upload { &self.uploads } else { &self.downloads }
    }

    pub(crate) fn verifies(&self) -> bool {
        self.verify.load(Relaxed) != 0
    }
}

/// The command's side of the stats.
pub struct SharedStats {
    file: OwnedFd,
    name: String,
    stats: &'static RunStats,
}

impl SharedStats {
    /// With `verify`, the processes compare each copy that they take over.
    pub fn create(verify: bool) -> io::Result<Self> {
        let mut token = [0; 8];
        rustix::rand::getrandom(&mut token, GetRandomFlags::empty())?;
        let name = format!("busway-{:016x}", u64::from_ne_bytes(token));
        let file =
            rustix::fs::memfd_create(&name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, size_of::<RunStats>() as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        let stats = map(&file)?;
        stats.verify.store(verify.into(), Relaxed);
        Ok(Self { file, name, stats })
    }

    /// The value of [`VARIABLE`] that leads a process here.
    pub fn address(&self) -> String {
        format!("/proc/{}/fd/{}:{}", process::id(), self.file.as_raw_fd(), self.name)
    }

    pub fn get(&self) -> &RunStats {
        self.stats
    }
}

fn map(file: &OwnedFd) -> io::Result<&'static RunStats> {
    if rustix::fs::fstat(file)?.st_size != size_of::<RunStats>() as i64 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the file has the right size and cannot shrink, any bytes are a valid `RunStats`, and the
    // mapping is never removed.
    unsafe {
        let address =
            mm::mmap(ptr::null_mut(), size_of::<RunStats>(), access, MapFlags::SHARED, file, 0)?;
        Ok(&*address.cast())
    }
}

// SAFETY: all zeros is a valid `RunStats`.
static PRIVATE: RunStats = unsafe { std::mem::zeroed() };
static CURRENT: AtomicPtr<RunStats> = AtomicPtr::new((&raw const PRIVATE).cast_mut());

/// This process's stats: the shared ones once [`attach`] has found them.
#[inline]
pub(crate) fn current() -> &'static RunStats {
    // SAFETY: only static references are stored.
    unsafe { &*CURRENT.load(Acquire) }
}

/// Gives null to a caller whose `RunStats` has another size, and so is of another version.
#[cfg_attr(busway_preload, unsafe(no_mangle))]
extern "C" fn busway_tally(size: usize) -> Option<&'static RunStats> {
    attach();
    (size == size_of::<RunStats>()).then(current)
}

/// The stats of the library that is preloaded into this process, if there is one.
pub fn of_preloaded() -> Option<&'static RunStats> {
    type Find = extern "C" fn(usize) -> Option<&'static RunStats>;
    // SAFETY: the name is a C string, and this is its type. Null becomes `None`.
    let find = unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, c"busway_tally".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<Find>>(found)
    };
    find?(size_of::<RunStats>())
}

/// Switches to the stats that the environment names, if they are still there.
pub(crate) fn attach() {
    let find = || {
        let address = env::var(VARIABLE).ok()?;
        let (path, name) = address.split_once(':')?;
        // The variable can outlive `busway run`, and the path then leads to another process's file.
        fs::read_link(path).ok()?.to_str()?.strip_prefix("/memfd:")?.strip_prefix(name)?;
        map(&fs::File::options().read(true).write(true).open(path).ok()?.into()).ok()
    };
    if ptr::eq(current(), &PRIVATE)
        && let Some(stats) = find()
    {
        CURRENT.store(ptr::from_ref(stats).cast_mut(), Release);
    }
}

/// Attaches and counts a process whose `cuInit` went through another library, and so past its hook.
pub(crate) fn attach_once() {
    static HAS_TRIED: AtomicBool = AtomicBool::new(false);
    if !HAS_TRIED.load(Relaxed) && !HAS_TRIED.swap(true, Relaxed) {
        attach();
        count_this_process();
    }
}

/// Counts this process as a user of CUDA, once.
pub(crate) fn count_this_process() {
    // A child that is forked after this cannot use CUDA, and so needs no count of its own.
    static IS_COUNTED: AtomicBool = AtomicBool::new(false);
    if !IS_COUNTED.swap(true, Relaxed) {
        current().cuda_processes.fetch_add(1, Relaxed);
    }
}
