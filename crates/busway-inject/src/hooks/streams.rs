//! Hooks for the calls that decide when a pinned file can be unpinned: captures, and waits for the host.

use std::ffi::{c_uint, c_void};

use busway::in_place::release;
use busway_cuda::sys::*;
use busway_host::hook_guard;

fn begin_capture(driver: impl FnOnce() -> CUresult) -> CUresult {
    hook_guard(release::note_capture);
    let result = driver();
    if result != CUresult::CUDA_SUCCESS {
        release::note_capture_end();
    }
    result
}

fn end_capture(driver: impl FnOnce() -> CUresult) -> CUresult {
    let result = driver();
    // After any other error, the stream is still capturing or never was.
    if let CUresult::CUDA_SUCCESS
    | CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    | CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED = result
    {
        release::note_capture_end();
    }
    result
}

fn wait_for_host(driver: impl FnOnce() -> CUresult) -> CUresult {
    let _postponed = hook_guard(release::postpone);
    driver()
}

/// Defines a hook for each function, and for its twin with the per-thread default stream.
macro_rules! stream_hooks {
    ($($legacy:ident $per_thread:ident $arguments:tt => $body:ident;)*) => {
        driver_hooks! {$(
            fn $legacy $arguments [driver] { $body(driver) }
            fn $per_thread $arguments [driver] { $body(driver) }
        )*}
    };
}

stream_hooks! {
    cuStreamBeginCapture cuStreamBeginCapture_ptsz (stream: CUstream) => begin_capture;
    cuStreamBeginCapture_v2 cuStreamBeginCapture_v2_ptsz
    (stream: CUstream, mode: CUstreamCaptureMode) => begin_capture;
    cuStreamBeginCaptureToCig cuStreamBeginCaptureToCig_ptsz
    (stream: CUstream, parameters: *mut CUstreamCigCaptureParams) => begin_capture;
    cuStreamBeginCaptureToGraph cuStreamBeginCaptureToGraph_ptsz
    (
        stream: CUstream, graph: CUgraph, nodes: *const CUgraphNode, edges: *const CUgraphEdgeData,
        count: usize, mode: CUstreamCaptureMode
    ) => begin_capture;
    cuStreamEndCapture cuStreamEndCapture_ptsz (stream: CUstream, graph: *mut CUgraph) => end_capture;

    cuStreamWaitValue32_v2 cuStreamWaitValue32_v2_ptsz
    (stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint) => wait_for_host;
    cuStreamWaitValue64_v2 cuStreamWaitValue64_v2_ptsz
    (stream: CUstream, address: CUdeviceptr, value: u64, flags: c_uint) => wait_for_host;
    cuStreamBatchMemOp_v2 cuStreamBatchMemOp_v2_ptsz
    (stream: CUstream, count: c_uint, operations: *mut CUstreamBatchMemOpParams, flags: c_uint) => wait_for_host;
    cuLaunchHostFunc cuLaunchHostFunc_ptsz
    (stream: CUstream, function: CUhostFn, data: *mut c_void) => wait_for_host;
    cuLaunchHostFunc_v2 cuLaunchHostFunc_v2_ptsz
    (stream: CUstream, function: CUhostFn, data: *mut c_void, mode: c_uint) => wait_for_host;
}
