//! The types and output parameters that every exported function uses.

use busway_cuda::sys::CUresult;

/// A context, stream, event or graph, as the program sees it.
pub type Handle = usize;

pub type CuResult<T = ()> = Result<T, CUresult>;

pub const INVALID_VALUE: CUresult = CUresult::CUDA_ERROR_INVALID_VALUE;

/// Stores a value in an output parameter.
pub unsafe fn write_out<T>(out: *mut T, value: T) -> CuResult {
    if out.is_null() {
        return Err(INVALID_VALUE);
    }
    // SAFETY: the pointer is not null, and the program passed it as an output.
    unsafe { out.write(value) };
    Ok(())
}
