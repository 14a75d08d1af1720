//! The types and output parameters that every exported function uses.

use busway_cuda::sys::CUresult;

/// A context, stream, event or graph, as the program sees it.
pub type Handle = usize;

pub type Outcome<T = ()> = Result<T, CUresult>;

pub const INVALID_VALUE: CUresult = CUresult::CUDA_ERROR_INVALID_VALUE;

/// Stores a function's result.
pub unsafe fn give<T>(out: *mut T, value: T) -> Outcome {
    if out.is_null() {
        return Err(INVALID_VALUE);
    }
    // SAFETY: the caller passed a place for the result.
    unsafe { out.write(value) };
    Ok(())
}
