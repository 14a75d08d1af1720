//! Looks up symbols in the recorded process.

use std::{
    ffi::{CStr, c_void},
    mem,
};

/// # Safety
/// `T` must be the type of a pointer to the symbol.
pub unsafe fn symbol<T>(name: &CStr) -> Option<T> {
    // SAFETY: the name is a C string, and the caller guarantees the type.
    unsafe {
        let found: *mut c_void = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!found.is_null()).then(|| mem::transmute_copy(&found))
    }
}
