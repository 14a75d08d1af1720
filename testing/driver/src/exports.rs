//! The wrapper around every exported driver function.

use busway_cuda::sys::CUresult;

use crate::{abi::CuResult, faults, process};

/// Exports driver functions, and lists them in `EXPORTS`. Each body returns a `CuResult`.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
                let arguments: &[(u64, usize)] = &[$(crate::cupti::raw_argument(&$argument)),*];
                crate::cupti::traced(concat!(stringify!($name), "\0"), arguments, || {
                    // SAFETY: the caller keeps the driver API's contract for each pointer.
                    #[allow(unused_unsafe)]
                    crate::exports::run_checked(stringify!($name), || unsafe { $body })
                })
            }
        )*

        pub const EXPORTS: &[(&str, *const ())] = &[$((stringify!($name), $name as *const ())),*];
    };
}

/// Runs a function's body, unless the driver is not initialised or a test has asked for a failure.
pub fn run_checked(function: &str, body: impl FnOnce() -> CuResult) -> CUresult {
    let result =
        process::check_alive(function).and_then(|()| faults::check(function)).and_then(|()| body());
    result.err().unwrap_or(CUresult::CUDA_SUCCESS)
}
