//! The workload's side of `benchmarks/run.py`'s protocol.

use std::{
    ffi::{CStr, c_char, c_void},
    io, mem,
    time::{Duration, Instant},
};

/// Answers each line `CASE BYTES` on stdin with the seconds that the case took.
pub fn serve(mut time_case: impl FnMut(&str, usize) -> Duration) {
    for line in io::stdin().lines().map_while(Result::ok) {
        let (case, len) = line.split_once(' ').expect("a case and a size");
        println!("{}", time_case(case, len.parse().expect("a size")).as_secs_f64());
    }
}

pub fn timed(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

/// A function of the loaded driver as a program finds it or, if it `is_direct`, past busway's hook.
///
/// # Safety
/// `F` must be the function's type.
pub unsafe fn driver_function<F>(name: &CStr, is_direct: bool) -> F {
    type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
    // SAFETY: the names are C strings, and the C library's `dlsym` has that type.
    unsafe {
        let [library, driver] =
            [c"libc.so.6", c"libcuda.so.1"].map(|name| libc::dlopen(name.as_ptr(), libc::RTLD_NOW));
        let real = libc::dlvsym(library, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr());
        let dlsym =
            if is_direct { mem::transmute::<*mut c_void, Dlsym>(real) } else { libc::dlsym };
        mem::transmute_copy(&dlsym(driver, name.as_ptr()))
    }
}
