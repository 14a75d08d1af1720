//! Moves a 2D or 3D copy's rows between the program's memory, the ring and the GPU.

use std::ops::Range;

use busway_cuda::{
    Result, StreamRef, call,
    sys::{CUDA_MEMCPY3D, CUarray, CUmemorytype},
};
use busway_host::{
    stores::{self, Appender, Stores},
    workers::Job,
};

use super::blocks::{Block, Triple, blocks};
use crate::{Direction, Transfer, Waiting};

/// The hardware prefetcher cannot foresee the jump to the next row. Rows this many bytes ahead are
/// prefetched in software, which makes short ones a third faster.
const PREFETCH_DISTANCE: usize = 4096;

/// Rows in linear memory, on either side.
#[derive(Debug, Clone, Copy)]
pub struct Pitched {
    /// The address of the copy's first byte.
    pub start: usize,
    pub pitch: usize,
    pub rows_per_slice: usize,
}

impl Pitched {
    fn address(&self, [x, y, z]: Triple) -> usize {
        self.start + (z * self.rows_per_slice + y) * self.pitch + x
    }

    /// The bytes from the first of a copy to its last.
    pub fn span(&self, [width, height, depth]: Triple) -> Option<usize> {
        let last_row = (depth - 1).checked_mul(self.rows_per_slice)?.checked_add(height - 1)?;
        let span = last_row.checked_mul(self.pitch)?.checked_add(width)?;
        self.start.checked_add(span).map(|_| span)
    }

    /// The extent as the fewest rows and slices that visit the same addresses in the same order.
    fn simplified(&self, [width, height, depth]: Triple) -> Triple {
        match () {
            () if depth > 1 && self.rows_per_slice != height => [width, height, depth],
            () if self.pitch != width => [width, height * depth, 1],
            () => [width * height * depth, 1, 1],
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub enum DeviceSide {
    Linear(Pitched),
    /// The handle is a `CUarray`.
    Array {
        handle: usize,
        origin: Triple,
    },
}

/// Offsets count the rows' bytes alone, in order.
#[derive(Debug, Clone, Copy)]
pub struct Rows {
    pub(super) direction: Direction,
    pub(super) extent: Triple,
    pub(super) host: Pitched,
    pub(super) device: DeviceSide,
}

impl Rows {
    pub(crate) fn host_range(&self) -> Range<usize> {
        self.host.start..self.host.address(self.extent.map(|len| len - 1)) + 1
    }

    /// Has the driver download the rows' bytes from `offset` on, to check a copy. It is slow.
    ///
    /// # Safety
    /// The copy's device memory must be valid, and hold that many bytes.
    pub unsafe fn read_device(
        &self,
        offset: usize,
        to: &mut [u8],
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let download = Self { direction: Direction::Download, ..*self };
        // SAFETY: passed on from the caller. A download to pageable memory is complete on return.
        unsafe { download.enqueue(offset, to.as_mut_ptr(), to.len(), stream) }
    }

    /// As [`read_device`](Self::read_device), for the host's side.
    ///
    /// # Safety
    /// The copy's host memory must be valid, and hold that many bytes.
    pub unsafe fn read_host(&self, offset: usize, to: &mut [u8]) {
        let upload = Self { direction: Direction::Upload, ..*self };
        // SAFETY: passed on from the caller.
        unsafe { upload.run(offset, to.as_mut_ptr(), to.len(), Stores::Cached) }
    }

    /// As [`StagedCopy::enqueue`](crate::staging::StagedCopy::enqueue).
    pub(crate) unsafe fn enqueue(
        &self,
        offset: usize,
        mut staged: *mut u8,
        len: usize,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let extent = match self.device {
            DeviceSide::Linear(device) => device.simplified(self.extent),
            DeviceSide::Array { .. } => self.extent,
        };
        for block in blocks(extent, offset..offset + len) {
            // SAFETY: passed on from the caller.
            unsafe { self.enqueue_block(block, staged, stream) }?;
            staged = staged.wrapping_add(block.len());
        }
        Ok(())
    }

    unsafe fn enqueue_block(
        &self,
        block: Block,
        host: *mut u8,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let [width, height, depth] = block.extent;
        let mut upload = CUDA_MEMCPY3D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: host.cast(),
            srcPitch: width,
            srcHeight: height,
            WidthInBytes: width,
            Height: height,
            Depth: depth,
            ..Default::default()
        };
        match self.device {
            DeviceSide::Linear(device) if block.len() == width => {
                let (direction, device) = (self.direction, device.address(block.origin) as u64);
                let waiting = Waiting::Never;
                let row = Transfer { direction, host, device, len: width, stream, waiting };
                // SAFETY: passed on from the caller.
                return unsafe { row.enqueue() };
            }
            DeviceSide::Linear(device) => {
                upload.dstMemoryType = CUmemorytype::CU_MEMORYTYPE_DEVICE;
                upload.dstDevice = device.address(block.origin) as u64;
                upload.dstPitch = device.pitch;
                upload.dstHeight = if depth > 1 { device.rows_per_slice } else { height };
            }
            DeviceSide::Array { handle, origin } => {
                upload.dstMemoryType = CUmemorytype::CU_MEMORYTYPE_ARRAY;
                upload.dstArray = handle as CUarray;
                [upload.dstXInBytes, upload.dstY, upload.dstZ] =
                    [0, 1, 2].map(|axis| origin[axis] + block.origin[axis]);
            }
        }
        let shape = if self.direction == Direction::Upload { upload } else { reversed(&upload) };
        // SAFETY: passed on from the caller.
        unsafe { call!(cuMemcpy3DAsync_v2(&shape, stream.as_raw())) }
    }
}

/// The same copy with its source and destination exchanged.
pub fn reversed(shape: &CUDA_MEMCPY3D) -> CUDA_MEMCPY3D {
    macro_rules! exchanged {
        ($($source:ident $destination:ident,)*) => {
            CUDA_MEMCPY3D {
                $($source: shape.$destination as _, $destination: shape.$source as _,)*
                ..*shape
            }
        };
    }
    exchanged! {
        srcXInBytes dstXInBytes, srcY dstY, srcZ dstZ, srcLOD dstLOD, srcMemoryType dstMemoryType,
        srcHost dstHost, srcDevice dstDevice, srcArray dstArray, srcPitch dstPitch, srcHeight dstHeight,
    }
}

impl Job for Rows {
    unsafe fn run(&self, offset: usize, staged: *mut u8, len: usize, stores: Stores) {
        let [width, height, _] = self.host.simplified(self.extent);
        let row = offset / width;
        let [mut x, mut y, mut z] = [offset % width, row % height, row / height];
        let ahead = PREFETCH_DISTANCE.div_ceil(width).wrapping_mul(self.host.pitch);
        let (mut done, mut ring) = (0, Appender::new(staged, stores));
        while done < len {
            let (host, part) =
                (self.host.address([x, y, z]) as *mut u8, (width - x).min(len - done));
            // SAFETY: the part is within one of the program's rows and within the staged range.
            unsafe {
                match self.direction {
                    Direction::Upload => {
                        stores::prefetch(host.wrapping_add(ahead), width.min(PREFETCH_DISTANCE));
                        ring.append(host, part);
                    }
                    Direction::Download => {
                        stores::copy_unfenced(host, staged.add(done), part, stores)
                    }
                }
            }
            done += part;
            [x, y, z] = if y + 1 < height { [0, y + 1, z] } else { [0, 0, z + 1] };
        }
        ring.finish();
    }
}
