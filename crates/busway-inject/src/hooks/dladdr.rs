//! `dladdr`, with which programs find the driver's file from one of its functions.

use std::{
    ffi::{c_int, c_void},
    mem,
};

use super::{hook::Hook, table};
use crate::loader::NextFunction;

static DLADDR: NextFunction = NextFunction::named(c"dladdr");
static DLADDR1: NextFunction = NextFunction::named(c"dladdr1");

/// Call at load: a look-up clears `dlerror`, which `dladdr` does not.
pub fn find_next_functions() {
    DLADDR.address();
    DLADDR1.address();
}

fn without_hook(address: usize) -> usize {
    table::at(address).map_or(address, Hook::real)
}

#[cfg_attr(busway_preload, unsafe(no_mangle))]
unsafe extern "C" fn dladdr(address: usize, info: *mut c_void) -> c_int {
    // SAFETY: glibc defines the function with this type, and these are the program's arguments.
    unsafe {
        let next: unsafe extern "C" fn(usize, *mut c_void) -> c_int =
            mem::transmute(DLADDR.address());
        next(without_hook(address), info)
    }
}

#[cfg_attr(busway_preload, unsafe(no_mangle))]
unsafe extern "C" fn dladdr1(
    address: usize,
    info: *mut c_void,
    extra: *mut c_void,
    flags: c_int,
) -> c_int {
    // SAFETY: as in `dladdr`.
    unsafe {
        let next: unsafe extern "C" fn(usize, *mut c_void, *mut c_void, c_int) -> c_int =
            mem::transmute(DLADDR1.address());
        next(without_hook(address), info, extra, flags)
    }
}
