//! Classifies the driver calls that affect counter collection, and reads their parameters.

use std::ffi::CStr;

use busway_cuda::{StreamRef, sys::CUresult};
use busway_data::counters::Allocated;

use crate::driver_call::{DriverCall, base_name};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// Launches a kernel or a graph.
    Launch,
    /// Blocks its stream until the host or another process acts.
    StreamWait,
    BeginCapture,
    EndCapture,
    /// May destroy a context.
    DestroyContext,
    Allocate {
        is_system: bool,
        is_device: bool,
    },
}

impl CallKind {
    pub fn of(function: &str) -> Option<Self> {
        let starts = |names: &[&str]| names.iter().any(|name| function.starts_with(name));
        let allocate = |is_system, is_device| Self::Allocate { is_system, is_device };
        Some(match base_name(function) {
            "cuLaunchKernel"
            | "cuLaunchKernelEx"
            | "cuLaunchCooperativeKernel"
            | "cuGraphLaunch" => Self::Launch,
            "cuMemAllocHost_v2" | "cuMemHostAlloc" | "cuMemHostRegister_v2" => {
                allocate(true, false)
            }
            "cuMemAlloc_v2" | "cuMemAllocAsync" | "cuMemAllocFromPoolAsync" => {
                allocate(false, true)
            }
            "cuMemAllocPitch_v2" => allocate(false, true),
            "cuMemAllocManaged" | "cuMemMap" => allocate(true, true),
            _ if starts(&[
                "cuStreamWaitValue",
                "cuStreamBatchMemOp",
                "cuWaitExternalSemaphores",
            ]) =>
            {
                Self::StreamWait
            }
            _ if starts(&["cuLaunchHostFunc", "cuStreamAddCallback"]) => Self::StreamWait,
            _ if starts(&["cuStreamBeginCapture"]) => Self::BeginCapture,
            _ if starts(&["cuStreamEndCapture"]) => Self::EndCapture,
            _ if starts(&[
                "cuCtxDestroy",
                "cuDevicePrimaryCtxRelease",
                "cuDevicePrimaryCtxReset",
            ]) =>
            {
                Self::DestroyContext
            }
            _ => return None,
        })
    }
}

/// Returns the stream of a [`CallKind::Launch`] or a [`CallKind::StreamWait`].
pub fn stream<'a>(call: &DriverCall<'a>) -> Option<StreamRef<'a>> {
    // SAFETY: these are the offsets of each function's stream. A launch's seven 32-bit sizes take
    // four words.
    unsafe {
        let word = match base_name(call.function) {
            "cuLaunchKernel" | "cuLaunchCooperativeKernel" => call.param_words::<6>()?[5],
            "cuLaunchKernelEx" => (call.param_words::<1>()?[0] as *const [u64; 5]).as_ref()?[4],
            "cuGraphLaunch" => call.param_words::<2>()?[1],
            "cuWaitExternalSemaphoresAsync" => call.param_words::<4>()?[3],
            _ => call.param_words::<1>()?[0],
        };
        Some(call.stream(word))
    }
}

/// Returns the name of the kernel or graph that a [`CallKind::Launch`] runs.
pub fn kernel_name<'a>(call: &DriverCall<'a>) -> &'a [u8] {
    match call.data.symbolName {
        _ if base_name(call.function) == "cuGraphLaunch" => b"CUDA graph",
        name if name.is_null() => b"kernel",
        // SAFETY: for a kernel's launch, CUPTI gives a C string.
        name => unsafe { CStr::from_ptr(name) }.to_bytes(),
    }
}

/// Whether a [`CallKind::EndCapture`] that has returned ended the capture. It also ends an invalid
/// one.
pub fn has_ended_capture(call: &DriverCall<'_>) -> bool {
    matches!(
        call.result(),
        Some(
            CUresult::CUDA_SUCCESS
                | CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                | CUresult::CUDA_ERROR_STREAM_CAPTURE_UNJOINED
        )
    )
}

/// Adds the size of a successful [`CallKind::Allocate`] to the totals.
pub fn add_allocation(
    call: &DriverCall<'_>,
    [is_system, is_device]: [bool; 2],
    sum: &mut Allocated,
) {
    // SAFETY: the size is the second parameter, except that `cuMemAllocPitch` takes a width and a
    // height.
    let size = unsafe {
        match call.function {
            "cuMemAllocPitch_v2" => {
                call.param_words().map(|[_, _, width, rows]| width.saturating_mul(rows))
            }
            _ => call.param_words().map(|[_, size]| size),
        }
    };
    for (sum, applies) in [(&mut sum.system, is_system), (&mut sum.device, is_device)] {
        *sum = sum.saturating_add(size.filter(|_| applies).unwrap_or(0));
    }
}
