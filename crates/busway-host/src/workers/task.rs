//! One thread's piece of a job.

use crate::{
    pages,
    stores::{self, Stores},
};

/// Work that is more than a plain copy.
pub trait Job: Sync {
    /// Processes the `len` bytes from `offset` on, which are staged at `staged`.
    ///
    /// # Safety
    /// The staged range must be valid, with nothing else using it.
    unsafe fn run(&self, offset: usize, staged: *mut u8, len: usize, stores: Stores);
}

#[derive(Debug, Clone, Copy)]
pub enum Task {
    Copy { to: *mut u8, from: *const u8, len: usize, stores: Stores },
    Fill { to: *mut u8, len: usize, byte: u8 },
    Populate { start: usize, len: usize },
    Job { job: *const dyn Job, offset: usize, staged: *mut u8, len: usize, stores: Stores },
}

impl Task {
    pub fn of(job: &dyn Job, offset: usize, staged: *mut u8, len: usize, stores: Stores) -> Self {
        // SAFETY: only the lifetime changes, which whoever runs the task guarantees.
        let job = unsafe { std::mem::transmute::<&dyn Job, *const dyn Job>(job) };
        Self::Job { job, offset, staged, len, stores }
    }

    #[expect(clippy::len_without_is_empty, reason = "no task is empty")]
    pub fn len(&self) -> usize {
        let (Self::Copy { len, .. }
        | Self::Fill { len, .. }
        | Self::Populate { len, .. }
        | Self::Job { len, .. }) = *self;
        len
    }

    /// # Safety
    /// The task's ranges and job must be valid, with nothing else using its destination.
    pub unsafe fn run(self) {
        match self {
            // SAFETY: passed on from the caller.
            Self::Copy { to, from, len, stores } => unsafe { stores::copy(to, from, len, stores) },
            // SAFETY: passed on from the caller.
            Self::Fill { to, len, byte } => unsafe { to.write_bytes(byte, len) },
            Self::Populate { start, len } => pages::populate(start..start + len),
            // SAFETY: passed on from the caller.
            Self::Job { job, offset, staged, len, stores } => unsafe {
                (*job).run(offset, staged, len, stores)
            },
        }
    }
}
