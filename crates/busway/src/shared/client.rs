//! The Python module's side: it hands copies and loops to the preloaded library.

use std::{
    ffi::c_void,
    panic::{self, AssertUnwindSafe},
    time::{Duration, Instant},
};

use busway_cuda::Device;
use busway_host::workers::{Job, ParallelFor, Workers};

use super::interface::{Interface, RawBatch, RawCopy, RawLoop, STORES, SYMBOL};
use crate::{Admitted, Bypass, Direction, Transfer, Waiting, staging::StagedCopy};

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
                // SAFETY: this is the batch below, and the engine guarantees the staged range.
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
    /// With the pool's address, which only the preloaded library may dereference.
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
