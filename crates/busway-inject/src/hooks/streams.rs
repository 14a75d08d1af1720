//! Hooks for the calls that decide when a pinned file can be unpinned: launches, waits and captures.

use std::ffi::{c_uint, c_void};

use busway::in_place::{captures, release};
use busway_cuda::{StreamRef, copies::CopyStream, sys::*};
use busway_host::hook_guard;

type Stream = StreamRef<'static>;

fn begin_capture(stream: Stream, driver: impl FnOnce() -> CUresult) -> CUresult {
    hook_guard(|| captures::begin(stream));
    let result = driver();
    if result != CUresult::CUDA_SUCCESS {
        hook_guard(|| captures::end(stream));
    }
    result
}

fn end_capture(stream: Stream, driver: impl FnOnce() -> CUresult) -> CUresult {
    let result = driver();
    // After any other error, the stream is still capturing or never was.
    if let CUresult::CUDA_SUCCESS
    | CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    | CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED = result
    {
        hook_guard(|| captures::end(stream));
    }
    result
}

/// For work that could wait for a later call. Unless a file is pinned, this adds one comparison.
#[inline]
fn launch(driver: impl FnOnce() -> CUresult) -> CUresult {
    let _postponed = release::has_pinned_files().then(|| hook_guard(release::postpone));
    driver()
}

fn handle(stream: CUstream, default: Stream) -> Stream {
    // SAFETY: the program keeps its stream alive while the hook runs, and we keep only its address.
    unsafe { CopyStream::asynchronous(stream, default).handle() }
}

/// Defines a hook for each function, and for its twin with the per-thread default stream.
macro_rules! stream_hooks {
    (
        captures { $($capture:ident $capture_twin:ident $capture_arguments:tt => $body:ident($stream:ident);)* }
        launches { $($launch:ident $launch_twin:ident $launch_arguments:tt;)* }
    ) => {
        driver_hooks! {
            $(
                fn $capture $capture_arguments [driver] { $body(handle($stream, Stream::LEGACY), driver) }
                fn $capture_twin $capture_arguments [driver] { $body(handle($stream, Stream::PER_THREAD), driver) }
            )*
            $(
                fn $launch $launch_arguments [driver] { launch(driver) }
                fn $launch_twin $launch_arguments [driver] { launch(driver) }
            )*
            fn cuStreamDestroy_v2(stream: CUstream) [driver] { end_capture(handle(stream, Stream::LEGACY), driver) }
        }
    };
}

stream_hooks! {
    captures {
        cuStreamBeginCapture cuStreamBeginCapture_ptsz (stream: CUstream) => begin_capture(stream);
        cuStreamBeginCapture_v2 cuStreamBeginCapture_v2_ptsz
        (stream: CUstream, mode: CUstreamCaptureMode) => begin_capture(stream);
        cuStreamBeginCaptureToCig cuStreamBeginCaptureToCig_ptsz
        (stream: CUstream, parameters: *mut CUstreamCigCaptureParams) => begin_capture(stream);
        cuStreamBeginCaptureToGraph cuStreamBeginCaptureToGraph_ptsz
        (
            stream: CUstream, graph: CUgraph, nodes: *const CUgraphNode, edges: *const CUgraphEdgeData,
            count: usize, mode: CUstreamCaptureMode
        ) => begin_capture(stream);
        cuStreamEndCapture cuStreamEndCapture_ptsz (stream: CUstream, graph: *mut CUgraph) => end_capture(stream);
        cuStreamEndCaptureToCig cuStreamEndCaptureToCig_ptsz (stream: CUstream) => end_capture(stream);
    }
    launches {
        cuLaunchKernel cuLaunchKernel_ptsz
        (
            kernel: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint, z: c_uint,
            shared_len: c_uint, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
        );
        cuLaunchCooperativeKernel cuLaunchCooperativeKernel_ptsz
        (
            kernel: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint, z: c_uint,
            shared_len: c_uint, stream: CUstream, arguments: *mut *mut c_void
        );
        cuLaunchKernelEx cuLaunchKernelEx_ptsz
        (config: *const CUlaunchConfig, kernel: CUfunction, arguments: *mut *mut c_void, extra: *mut *mut c_void);
        cuGraphLaunch cuGraphLaunch_ptsz (graph: CUgraphExec, stream: CUstream);
        cuLaunchHostFunc cuLaunchHostFunc_ptsz (stream: CUstream, function: CUhostFn, data: *mut c_void);
        cuLaunchHostFunc_v2 cuLaunchHostFunc_v2_ptsz
        (stream: CUstream, function: CUhostFn, data: *mut c_void, mode: c_uint);
        cuStreamAddCallback cuStreamAddCallback_ptsz
        (stream: CUstream, function: CUstreamCallback, data: *mut c_void, flags: c_uint);
        cuStreamWaitEvent cuStreamWaitEvent_ptsz (stream: CUstream, event: CUevent, flags: c_uint);
        cuStreamWaitValue32_v2 cuStreamWaitValue32_v2_ptsz
        (stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint);
        cuStreamWaitValue64_v2 cuStreamWaitValue64_v2_ptsz
        (stream: CUstream, address: CUdeviceptr, value: u64, flags: c_uint);
        cuStreamBatchMemOp_v2 cuStreamBatchMemOp_v2_ptsz
        (stream: CUstream, count: c_uint, operations: *mut CUstreamBatchMemOpParams, flags: c_uint);
        cuWaitExternalSemaphoresAsync cuWaitExternalSemaphoresAsync_ptsz
        (
            semaphores: *const CUexternalSemaphore, parameters: *const CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS,
            count: c_uint, stream: CUstream
        );
    }
}
