//! The calling thread's ID, cached to save a system call for each record.

use std::cell::Cell;

// This has no destructor, so it still works in a thread that is exiting.
thread_local! {
    static ID: Cell<u32> = const { Cell::new(0) };
}

#[inline]
pub fn current() -> u32 {
    if ID.get() == 0 {
        ID.set(rustix::thread::gettid().as_raw_nonzero().get() as u32);
    }
    ID.get()
}
