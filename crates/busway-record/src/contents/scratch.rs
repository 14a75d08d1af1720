//! Reusable buffers for the pieces that must be copied before they are hashed.
//!
//! They are not thread-locals. Registering a thread-local's destructor takes the dynamic loader's
//! lock, which a library's constructor may hold while it waits for CUDA.

use std::sync::Mutex;

use crate::thread_id;

/// Enough for 16 workers and as many of the program's threads.
const BUFFER_COUNT: usize = 32;

static BUFFERS: [Mutex<Vec<u8>>; BUFFER_COUNT] = [const { Mutex::new(Vec::new()) }; BUFFER_COUNT];

/// Calls `work` with `len` bytes of unspecified contents. It never waits for another thread.
pub fn with_buffer<T>(len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    // Each thread tries the same buffer first every time, so that the buffer stays in its cache.
    let first = thread_id::current() as usize;
    let free =
        (0..BUFFER_COUNT).find_map(|step| BUFFERS[(first + step) % BUFFER_COUNT].try_lock().ok());
    let Some(mut buffer) = free else { return work(&mut vec![0; len]) };
    if buffer.len() < len {
        buffer.resize(len, 0);
    }
    work(&mut buffer[..len])
}
