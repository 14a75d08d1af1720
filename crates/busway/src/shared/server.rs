//! The preloaded library's side: it runs the module's copies and loops as if they were its own.

use busway_cuda::{Error, StreamRef, sys::CUresult};
use busway_host::{
    stores::Stores,
    workers::{Job, ParallelFor, Task, Workers},
};

use super::interface::{RawBatch, RawCopy, RawLoop, STORES};
use crate::{Direction, Transfer, Waiting, staging::StagedCopy};

fn direction(is_upload: bool) -> Direction {
    if is_upload { Direction::Upload } else { Direction::Download }
}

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
