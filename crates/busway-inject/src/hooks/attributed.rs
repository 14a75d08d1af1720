//! Hooks for `cuMemcpyWithAttributesAsync`.

use busway_cuda::{copies::AttributedCopy, sys::CUresult};

use super::{batches, copies::copy_hooks};

#[inline]
fn intercept(copy: AttributedCopy, driver: impl FnOnce() -> CUresult) -> CUresult {
    batches::intercept(copy.as_batch(), driver)
}

busway_cuda::copy_functions!(attributed, copy_hooks);
