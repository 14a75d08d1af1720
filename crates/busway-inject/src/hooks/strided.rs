//! 2D and 3D copies. They stay with the driver, and are counted so that the summary shows them.

use busway::Bypass;
use busway_cuda::sys::{CUDA_MEMCPY2D, CUDA_MEMCPY3D, CUresult, CUstream};

use crate::tally;

trait Shape {
    fn len(&self) -> usize;
}

impl Shape for CUDA_MEMCPY2D {
    fn len(&self) -> usize {
        self.WidthInBytes.saturating_mul(self.Height)
    }
}

impl Shape for CUDA_MEMCPY3D {
    fn len(&self) -> usize {
        self.WidthInBytes.saturating_mul(self.Height).saturating_mul(self.Depth)
    }
}

fn counted(result: CUresult, shape: *const impl Shape) -> CUresult {
    if result == CUresult::CUDA_SUCCESS {
        // SAFETY: the driver has just read the description.
        let len = unsafe { shape.as_ref() }.map_or(0, Shape::len);
        tally::current().bypassed(Bypass::Strided).add(len);
    }
    result
}

driver_hooks! {
    fn cuMemcpy2D_v2(shape: *const CUDA_MEMCPY2D) [driver] { counted(driver(), shape) }
    fn cuMemcpy2D_v2_ptds(shape: *const CUDA_MEMCPY2D) [driver] { counted(driver(), shape) }
    fn cuMemcpy2DUnaligned_v2(shape: *const CUDA_MEMCPY2D) [driver] { counted(driver(), shape) }
    fn cuMemcpy2DUnaligned_v2_ptds(shape: *const CUDA_MEMCPY2D) [driver] { counted(driver(), shape) }
    fn cuMemcpy2DAsync_v2(shape: *const CUDA_MEMCPY2D, stream: CUstream) [driver] { counted(driver(), shape) }
    fn cuMemcpy2DAsync_v2_ptsz(shape: *const CUDA_MEMCPY2D, stream: CUstream) [driver] { counted(driver(), shape) }
    fn cuMemcpy3D_v2(shape: *const CUDA_MEMCPY3D) [driver] { counted(driver(), shape) }
    fn cuMemcpy3D_v2_ptds(shape: *const CUDA_MEMCPY3D) [driver] { counted(driver(), shape) }
    fn cuMemcpy3DAsync_v2(shape: *const CUDA_MEMCPY3D, stream: CUstream) [driver] { counted(driver(), shape) }
    fn cuMemcpy3DAsync_v2_ptsz(shape: *const CUDA_MEMCPY3D, stream: CUstream) [driver] { counted(driver(), shape) }
}
