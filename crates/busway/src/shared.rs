//! Lets the Python module use the preloaded library's engine, so that a process under `busway run`
//! has one thread pool and one budget of pinned memory.
//!
//! The two libraries are compiled apart, and may be of different releases. So only C types pass
//! between them, no panic does, and a change to these types needs a new [`SYMBOL`].

use std::{
    ffi::{CStr, c_void},
    panic::{self, AssertUnwindSafe},
    time::{Duration, Instant},
};

use busway_cuda::{
    Device, DevicePtr, Error, StreamRef,
    sys::{CUresult, CUstream},
};
use busway_host::{
    stores::Stores,
    workers::{Job, ParallelFor, Task, Workers},
};

use crate::{Admitted, Bypass, Direction, Transfer, Waiting, staging::StagedCopy};

/// The name under which the preloaded library exports its [`Interface`].
const SYMBOL: &CStr = c"busway_engine_v1";

/// Both `stage` functions use the current context, and give false to have the driver make the copy.
#[repr(C)]
pub struct Interface {
    pub stage: unsafe extern "C" fn(&RawCopy) -> bool,
    pub stage_batch: unsafe extern "C" fn(&RawBatch) -> bool,
    /// Takes a GPU's ordinal, and gives its pool or null.
    pub pool: extern "C" fn(usize) -> *const c_void,
    /// Takes a pool, and gives false if an iteration panicked.
    pub for_each: unsafe extern "C" fn(*const c_void, &RawLoop) -> bool,
}

#[repr(C)]
pub struct RawCopy {
    is_upload: bool,
    host: *mut u8,
    device: DevicePtr,
    len: usize,
    stream: CUstream,
}

/// A batch of the module's, with its methods. Each gives false if it failed or panicked.
#[repr(C)]
pub struct RawBatch {
    is_upload: bool,
    len: usize,
    stream: CUstream,
    batch: *const c_void,
    /// The last argument is an index in [`STORES`].
    run: unsafe extern "C" fn(*const c_void, usize, *mut u8, usize, usize) -> bool,
    enqueue: unsafe extern "C" fn(*const c_void, usize, *mut u8, usize) -> bool,
}

#[repr(C)]
pub struct RawLoop {
    count: usize,
    body: *const c_void,
    run: unsafe extern "C" fn(*const c_void, usize) -> bool,
}

// SAFETY: `batch` points to a `Job`, which is `Sync`.
unsafe impl Sync for RawBatch {}
// SAFETY: `body` points to a closure that is `Sync`.
unsafe impl Sync for RawLoop {}

const STORES: [Stores; 3] = [Stores::Cached, Stores::Shared, Stores::Streaming];

fn direction(is_upload: bool) -> Direction {
    if is_upload { Direction::Upload } else { Direction::Download }
}

fn succeeds(work: impl FnOnce() -> bool) -> bool {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or(false)
}

/// The module's handle to the preloaded engine.
#[derive(Clone, Copy)]
pub struct Preloaded(&'static Interface);

impl Preloaded {
    pub fn find() -> Option<Self> {
        // SAFETY: the name is a C string, and the symbol is a static of this type.
        unsafe { libc::dlsym(libc::RTLD_DEFAULT, SYMBOL.as_ptr()).cast::<Interface>().as_ref() }
            .map(Self)
    }

    /// # Safety
    /// As for [`Engine::stage`](crate::Engine::stage).
    pub unsafe fn stage(self, copy: &Admitted<'_>) -> Result<Duration, Bypass> {
        let Transfer { direction, host, device, len, stream, waiting } = **copy;
        let (is_upload, stream) = (direction == Direction::Upload, stream.as_raw());
        let (raw, started) = (RawCopy { is_upload, host, device, len, stream }, Instant::now());
        // SAFETY: passed on from the caller.
        let is_staged = waiting == Waiting::Allowed && unsafe { (self.0.stage)(&raw) };
        is_staged.then(|| started.elapsed()).ok_or(Bypass::Failure)
    }

    /// # Safety
    /// The batch's ranges must be valid, and its context current.
    pub(crate) unsafe fn stage_batch<B: StagedCopy + Job>(self, batch: &B) -> Result<(), Bypass> {
        unsafe extern "C" fn run<B: Job>(
            batch: *const c_void,
            offset: usize,
            staged: *mut u8,
            len: usize,
            stores: usize,
        ) -> bool {
            succeeds(|| {
                // SAFETY: this is the batch below, and the engine vouches for the staged range.
                unsafe { (*batch.cast::<B>()).run(offset, staged, len, STORES[stores]) };
                true
            })
        }
        unsafe extern "C" fn enqueue<B: StagedCopy>(
            batch: *const c_void,
            offset: usize,
            staged: *mut u8,
            len: usize,
        ) -> bool {
            // SAFETY: as in `run`.
            succeeds(|| unsafe { (*batch.cast::<B>()).enqueue(offset, staged, len) }.is_ok())
        }
        let raw = RawBatch {
            is_upload: batch.direction() == Direction::Upload,
            len: batch.len(),
            stream: batch.stream().as_raw(),
            batch: (&raw const *batch).cast(),
            run: run::<B>,
            enqueue: enqueue::<B>,
        };
        // SAFETY: passed on from the caller.
        unsafe { (self.0.stage_batch)(&raw) }.then_some(()).ok_or(Bypass::Failure)
    }

    pub fn pool(self, device: Device) -> Pool {
        match (self.0.pool)(device.as_raw() as usize) as usize {
            0 => Pool::Own(Workers::near(device)),
            pool => Pool::Preloaded(self, pool),
        }
    }
}

/// The worker pool, in whichever library it is.
#[derive(Clone, Copy)]
pub enum Pool {
    Own(&'static Workers),
    /// With the pool's address, which only the preloaded library may follow.
    Preloaded(Preloaded, usize),
}

impl ParallelFor for Pool {
    fn for_each(&self, count: usize, body: &(dyn Fn(usize) + Sync)) {
        unsafe extern "C" fn run(body: *const c_void, index: usize) -> bool {
            succeeds(|| {
                // SAFETY: this is the reference below.
                unsafe { (*body.cast::<&(dyn Fn(usize) + Sync)>())(index) };
                true
            })
        }
        match *self {
            Self::Own(workers) => workers.for_each(count, body),
            Self::Preloaded(Preloaded(interface), pool) => {
                let raw = RawLoop { count, body: (&raw const body).cast(), run };
                // SAFETY: the pool came from this interface, and the body outlives the call.
                let is_done = unsafe { (interface.for_each)(pool as *const c_void, &raw) };
                assert!(is_done, "an iteration of a parallel loop panicked");
            }
        }
    }
}

// What follows runs in the preloaded library.

impl RawCopy {
    pub fn transfer(&self) -> Transfer<'_> {
        let Self { is_upload, host, device, len, stream } = *self;
        // SAFETY: the module keeps its stream alive during the call.
        let stream = unsafe { StreamRef::from_raw(stream) };
        Transfer {
            direction: direction(is_upload),
            host,
            device,
            len,
            stream,
            waiting: Waiting::Allowed,
        }
    }
}

impl RawLoop {
    /// # Panics
    /// If an iteration did.
    pub fn run_on(&self, workers: &Workers) {
        // SAFETY: the module keeps the body alive during the call.
        workers.for_each(self.count, &|index| assert!(unsafe { self.iterate(index) }));
    }

    unsafe fn iterate(&self, index: usize) -> bool {
        // SAFETY: passed on from the caller.
        unsafe { (self.run)(self.body, index) }
    }
}

impl Job for RawBatch {
    unsafe fn run(&self, offset: usize, staged: *mut u8, len: usize, stores: Stores) {
        let stores = STORES.iter().position(|&known| known == stores).unwrap_or(0);
        // SAFETY: passed on from the caller.
        assert!(unsafe { (self.run)(self.batch, offset, staged, len, stores) });
    }
}

impl StagedCopy for RawBatch {
    fn direction(&self) -> Direction {
        direction(self.is_upload)
    }

    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> StreamRef<'_> {
        // SAFETY: the module keeps its stream alive during the call.
        unsafe { StreamRef::from_raw(self.stream) }
    }

    fn task(&self, offset: usize, staged: *mut u8, len: usize, stores: Stores) -> Task {
        Task::of(self, offset, staged, len, stores)
    }

    unsafe fn enqueue(
        &self,
        offset: usize,
        staged: *mut u8,
        len: usize,
    ) -> busway_cuda::Result<()> {
        // SAFETY: passed on from the caller.
        let is_enqueued = unsafe { (self.enqueue)(self.batch, offset, staged, len) };
        let code = if is_enqueued { CUresult::CUDA_SUCCESS } else { CUresult::CUDA_ERROR_UNKNOWN };
        Error::check("cuMemcpyAsync", code)
    }
}
