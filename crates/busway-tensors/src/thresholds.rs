//! The sizes at which busway's copy engine takes over. They are in this crate because both the engine
//! and the portable cost model can depend on it.

/// No shorter copy is staged.
pub const MIN_COPY_LEN: usize = 1 << 20;

/// No shorter `memcpy` is split among threads, since it would end before they have woken.
pub const MIN_MEMCPY_LEN: usize = 2 << 20;

/// An asynchronous H2D copy on a busy stream is staged only from this size. Version 580 of the driver
/// buffers 2 MiB without waiting for the stream, and blocks from 3 MiB.
pub const MIN_BUSY_STREAM_LEN: usize = 4 << 20;
