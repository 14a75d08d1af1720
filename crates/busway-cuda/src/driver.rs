//! Finds `libcuda.so.1` and calls into it.

use std::cell::Cell;

use libloading::os::unix::Library;
use once_cell::race::OnceBox;

use crate::{Error, Result, sys::Api};

/// The name under which programs load the driver.
pub const LIBRARY: &str = "libcuda.so.1";

// Racing loaders each build a table and one wins. A lock could deadlock against the dynamic
// loader's own, which a thread in a library constructor holds.
static API: OnceBox<Api> = OnceBox::new();

thread_local! {
    static LOOKING_UP: Cell<bool> = const { Cell::new(false) };
}

/// The driver's functions, loading the driver if the process has not.
#[inline]
pub fn load() -> Result<&'static Api> {
    API.get_or_try_init(|| open(0))
}

/// The driver's functions, if the process has loaded the driver already.
pub fn loaded() -> Option<&'static Api> {
    API.get_or_try_init(|| open(libc::RTLD_NOLOAD)).ok()
}

/// Whether this thread is filling the table. A `dlsym` hook must then answer with the driver's own
/// functions, or it would end up calling itself.
pub fn is_looking_up() -> bool {
    LOOKING_UP.get()
}

#[cold]
fn open(flags: libc::c_int) -> Result<Box<Api>> {
    let outer = LOOKING_UP.replace(true);
    // SAFETY: the driver's constructors have no preconditions, and the table has its signatures.
    let api = unsafe {
        Library::open(Some(LIBRARY), libc::RTLD_LAZY | flags)
            .and_then(|library| Api::from_library(library))
    };
    LOOKING_UP.set(outer);
    api.map(Box::new).map_err(|error| Error::NoDriver(error.to_string()))
}

/// Calls a driver function by its exported name, giving a [`Result`]. Needs an `unsafe` block.
#[macro_export]
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match $crate::driver::load().map(|api| api.$function) {
            Ok(Some(function)) => $crate::Error::check(stringify!($function), function($($argument),*)),
            Ok(None) => Err($crate::Error::OldDriver(stringify!($function))),
            Err(error) => Err(error),
        }
    };
}

/// Like [`call!`] for a function with one output, written `|out| cuFunction(out, ...)`.
#[macro_export]
macro_rules! query {
    (|$out:ident| $($call:tt)*) => {{
        let mut value = Default::default();
        let $out = &raw mut value;
        $crate::call!($($call)*).map(|()| value)
    }};
}
