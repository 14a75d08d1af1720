//! Loads `libcuda.so.1` and its function table.

use std::cell::Cell;

use libloading::os::unix::Library;
use once_cell::race::OnceBox;

use crate::sys::Api;

/// The name under which programs load the driver.
pub const LIBRARY: &str = "libcuda.so.1";

// Threads that race each build a table, and one of them is kept. A lock could deadlock against the
// dynamic loader's lock, which a thread holds while it runs a library's constructor.
static API: OnceBox<Api> = OnceBox::new();

thread_local! {
    static IS_LOOKING_UP: Cell<bool> = const { Cell::new(false) };
}

/// Returns the function table, or the loader's error message. `flags` are passed to `dlopen`.
#[inline]
pub fn table(flags: libc::c_int) -> Result<&'static Api, String> {
    API.get_or_try_init(|| open(flags))
}

/// Returns the function table, if the process has already loaded the driver.
pub fn loaded() -> Option<&'static Api> {
    table(libc::RTLD_NOLOAD).ok()
}

/// Whether this thread is filling the table. A `dlsym` hook must then return the driver's own
/// functions, or the hooks would call themselves.
pub fn is_looking_up() -> bool {
    IS_LOOKING_UP.get()
}

#[cold]
fn open(flags: libc::c_int) -> Result<Box<Api>, String> {
    let outer = IS_LOOKING_UP.replace(true);
    // SAFETY: the driver's constructors have no preconditions, and the table has its signatures.
    let api = unsafe {
        Library::open(Some(LIBRARY), libc::RTLD_LAZY | flags)
            .and_then(|library| Api::from_library(library))
    };
    IS_LOOKING_UP.set(outer);
    api.map(Box::new).map_err(|error| error.to_string())
}
