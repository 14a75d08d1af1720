//! `cuGetProcAddress`.

use std::ffi::{CStr, c_char, c_int};

use busway_cuda::sys::CUresult;

use crate::{abi::write_out, contexts, copies, kernels, memory, streams};

const PER_THREAD_DEFAULT_STREAM: u64 = 2;

pub fn all() -> impl Iterator<Item = &'static (&'static str, *const ())> {
    [
        contexts::EXPORTS,
        copies::EXPORTS,
        crate::cublas::EXPORTS,
        kernels::EXPORTS,
        memory::EXPORTS,
        streams::EXPORTS,
        crate::strided::EXPORTS,
        crate::waiting_kernel::EXPORTS,
        EXPORTS,
    ]
    .into_iter()
    .flatten()
}

fn find(name: &str, version: c_int, flags: u64) -> *const () {
    let v2_since = match name {
        "cuMemcpyBatchAsync" => 13000,
        "cuGetProcAddress" => 12000,
        _ => 3020,
    };
    let versions: &[&str] = if version >= v2_since { &["_v2", ""] } else { &[""] };
    let suffixes: &[&str] =
        if flags == PER_THREAD_DEFAULT_STREAM { &["_ptds", "_ptsz", ""] } else { &[""] };
    let mut candidates = versions
        .iter()
        .flat_map(|version| suffixes.iter().map(move |suffix| format!("{name}{version}{suffix}")));
    let found = candidates.find_map(|candidate| all().find(|export| export.0 == candidate));
    found.map_or(std::ptr::null(), |export| export.1)
}

exports! {
    fn cuGetProcAddress(name: *const c_char, out: *mut *const (), version: c_int, flags: u64) {
        write_out(out, find(&CStr::from_ptr(name).to_string_lossy(), version, flags))
    }
    fn cuGetProcAddress_v2(name: *const c_char, out: *mut *const (), version: c_int, flags: u64, _status: usize) {
        write_out(out, find(&CStr::from_ptr(name).to_string_lossy(), version, flags))
    }
}
