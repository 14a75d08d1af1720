//! A kernel with any name that runs until the host releases it, as a collective waits for its
//! peers.

use std::{
    ffi::{CStr, c_char},
    sync::Arc,
};

use busway_cuda::sys::{CUresult, CUstream};

use crate::{cupti, stream_thread::sleep_while, streams};

#[repr(C)]
pub struct Config {
    sizes: [u32; 7],
    stream: CUstream,
}

exports! {
    // The function handle is the kernel's static name. Its argument points to a word in pinned
    // memory, and the kernel runs while that word is zero.
    fn cuLaunchKernelEx(config: &Config, name: *const c_char, arguments: *const *const usize, _extra: usize) {
        let flag = arguments.read().read();
        let work = Arc::new(move || sleep_while(|| (flag as *const u32).read_volatile() == 0));
        streams::enqueue(config.stream, Some(cupti::kernel(CStr::from_ptr(name), config.stream, work))).map(drop)
    }
}
