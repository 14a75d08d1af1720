//! Loads CUPTI, and turns the results of its functions into errors.

use std::{ffi::CStr, fmt, path::Path, ptr};

use super::generated::{Api, CUptiResult};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    /// This is `None` if the library or the function is missing.
    pub code: Option<CUptiResult>,
    message: String,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl Api {
    /// Loads the library by path or by name. It is never unloaded, since the driver keeps pointers
    /// into it.
    pub fn load(library: &Path) -> Result<&'static Self, Error> {
        // SAFETY: CUPTI's constructors have no preconditions, and the table has its signatures.
        let api = unsafe { Self::new(library) };
        api.map(|api| &*Box::leak(Box::new(api)))
            .map_err(|error| Error { code: None, message: error.to_string() })
    }

    #[doc(hidden)]
    pub fn check(&self, function: &str, code: Option<CUptiResult>) -> Result<(), Error> {
        let message = match code {
            Some(CUptiResult::CUPTI_SUCCESS) => return Ok(()),
            Some(code) => format!("{function} failed with {}", self.name_of(code)),
            None => format!("CUPTI has no {function}"),
        };
        Err(Error { code, message })
    }

    fn name_of(&self, code: CUptiResult) -> String {
        let mut name = ptr::null();
        // SAFETY: on success CUPTI stores a pointer to a static C string.
        unsafe {
            match self.cuptiGetResultString.map(|get| get(code, &mut name)) {
                Some(CUptiResult::CUPTI_SUCCESS) => CStr::from_ptr(name).to_string_lossy().into(),
                _ => format!("error {}", code.0),
            }
        }
    }
}

/// Calls a CUPTI function and returns a `Result`. It must be used in an `unsafe` block.
#[macro_export]
macro_rules! cupti {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($function), $api.$function.map(|function| function($($argument),*)))
    };
}

/// Calls a profiler function with its parameter struct, and returns the struct. `structSize` is set
/// to the end of the `last` field, which tells CUPTI the struct's version.
macro_rules! profiler_call {
    ($api:expr, $function:ident($type:ident ..= $last:ident { $($field:ident: $value:expr,)* })) => {{
        let mut params = $type { $($field: $value,)* ..Default::default() };
        params.structSize = std::mem::offset_of!($type, $last) + size_of_val(&params.$last);
        $crate::cupti!($api, $function(&mut params)).map(|()| params)
    }};
}
