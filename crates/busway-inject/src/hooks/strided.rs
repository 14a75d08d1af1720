//! Hooks for 2D and 3D copies. The driver makes them, and they are counted for the summary.

use busway::Bypass;
use busway_cuda::{
    copies::{StridedCopy, StridedShape},
    sys::CUresult,
};

use super::copies::copy_hooks;
use crate::stats;

#[inline]
fn intercept(copy: StridedCopy, driver: impl FnOnce() -> CUresult) -> CUresult {
    let result = driver();
    if result == CUresult::CUDA_SUCCESS {
        // SAFETY: the driver has just read the description.
        let extent = unsafe {
            match copy.shape {
                StridedShape::TwoD(shape) => {
                    shape.as_ref().map(|it| [it.WidthInBytes, it.Height, 1])
                }
                StridedShape::ThreeD(shape) => {
                    shape.as_ref().map(|it| [it.WidthInBytes, it.Height, it.Depth])
                }
            }
        };
        let len = extent.map_or(0, |extent| extent.into_iter().fold(1, usize::saturating_mul));
        stats::current().bypassed(Bypass::Strided).add(len);
    }
    result
}

busway_cuda::copy_functions!(strided, copy_hooks);
