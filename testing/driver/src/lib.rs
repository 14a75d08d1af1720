//! A stand-in for `libcuda.so.1`, NVML, CUPTI and cuBLAS, for tests on machines with no GPU. It is never shipped, and its
//! speed means nothing.
//!
//! Streams are real threads that pause at random, so a missing wait corrupts data. Where it blocks
//! and what it refuses follow version 580 of the real driver; the conformance programs run on both.
//! [`faults`] has the controls for a running program. These variables set the scene, each with
//! `TEST_DRIVER_` in front:
//!
//! - `GPUS`: how many (default 1). `INTEGRATED`: they share the host's memory.
//! - `PIN_LIMIT`: the most bytes that one call may pin. `DEVICE_LIMIT`: all device memory.
//! - `BUFFERED`: the longest `Async` upload that does not wait. `QUEUED_DOWNLOADS`: no `Async` download waits.
//! - `BAD_LINK`: every copy with pinned memory is corrupt. `BAD_PEERS`: so is every direct peer copy.
//! - `BUSY`: NVML reports another user. `GENERATION`: the Gen5 link's current speed.
//! - `SUBSCRIBED`: another profiler holds CUPTI. `BAD_ARITHMETIC`: cuBLAS gets one element wrong.
//! - `PROFILER_FAILS`: which of the profiler's calls fails, from 0. `PROFILER_ERROR`: with which code.

#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

/// Exports driver functions, and lists them in `EXPORTS`. Each body gives an [`Outcome`].
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
                let arguments: &[(u64, usize)] = &[$(crate::cupti::word_of(&$argument)),*];
                crate::cupti::traced(concat!(stringify!($name), "\0"), arguments, || {
                    // SAFETY: the caller keeps the driver API's contract for each pointer.
                    #[allow(unused_unsafe)]
                    crate::answer(stringify!($name), || unsafe { $body })
                })
            }
        )*

        pub const EXPORTS: &[(&str, *const ())] = &[$((stringify!($name), $name as *const ())),*];
    };
}

mod contexts;
mod copies;
mod cublas;
mod cupti;
pub mod faults;
mod kernels;
mod lookup;
mod memory;
mod nvml;
mod profiler;
mod state;
mod streams;
mod timeline;
mod waiting_kernel;

use busway_cuda::sys::CUresult;

type Outcome<T = ()> = Result<T, CUresult>;

const INVALID_VALUE: CUresult = CUresult::CUDA_ERROR_INVALID_VALUE;

fn answer(function: &str, body: impl FnOnce() -> Outcome) -> CUresult {
    let outcome = contexts::check_alive(function)
        .and_then(|()| faults::check(function))
        .and_then(|()| body());
    outcome.err().unwrap_or(CUresult::CUDA_SUCCESS)
}

fn setting(name: &str) -> Option<usize> {
    std::env::var(format!("TEST_DRIVER_{name}")).ok().map(|value| value.parse().unwrap())
}

/// Stores a function's result.
unsafe fn give<T>(out: *mut T, value: T) -> Outcome {
    if out.is_null() {
        return Err(INVALID_VALUE);
    }
    // SAFETY: the caller passed a place for the result.
    unsafe { out.write(value) };
    Ok(())
}
