//! One thread's piece of a job.

use crate::{
    pages,
    stores::{self, Stores},
};

#[derive(Debug, Clone, Copy)]
pub enum Task {
    Copy { to: *mut u8, from: *const u8, len: usize, stores: Stores },
    Fill { to: *mut u8, len: usize, byte: u8 },
    Populate { start: usize, len: usize },
}

impl Task {
    pub fn len(&self) -> usize {
        let (Self::Copy { len, .. } | Self::Fill { len, .. } | Self::Populate { len, .. }) = *self;
        len
    }

    /// # Safety
    /// The task's ranges must be valid, with nothing else using its destination.
    pub unsafe fn run(self) {
        match self {
            // SAFETY: passed on from the caller.
            Self::Copy { to, from, len, stores } => unsafe { stores::copy(to, from, len, stores) },
            // SAFETY: passed on from the caller.
            Self::Fill { to, len, byte } => unsafe { to.write_bytes(byte, len) },
            Self::Populate { start, len } => pages::populate(start..start + len),
        }
    }
}
