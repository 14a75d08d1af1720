//! Calls into the driver, with a `Result` for a missing library, a missing function or an error code.

pub use crate::library::{LIBRARY, is_looking_up, loaded};
use crate::{Error, Result, library, sys::Api};

/// Returns the driver's function table, and loads the driver if the process has not.
#[inline]
pub fn load() -> Result<&'static Api> {
    library::table(0).map_err(Error::NoDriver)
}

/// Calls a driver function by its exported name, and returns a [`Result`]. It must be used in an
/// `unsafe` block.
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
