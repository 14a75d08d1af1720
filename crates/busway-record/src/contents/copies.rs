//! Finds the host memory that an H2D or D2H copy uses, and when it can be hashed.

use busway_cuda::{
    MemoryKind, PointerInfo, StreamRef,
    copies::{BatchCopy, CopyCall, LinearCopy, StridedCopy, StridedShape},
    sys::{CUDA_MEMCPY2D, CUmemcpySrcAccessOrder, CUmemorytype},
};

use super::hash::Region;
use crate::{driver_call::DriverCall, memory_reader::MemoryReader};

/// Shorter copies and rows are not hashed. Knowing which small values are equal could reveal them,
/// as frequency analysis breaks a substitution cipher.
const MIN_HASHED_WIDTH: usize = 4 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HashTime {
    /// The memory holds the copied bytes when the call returns.
    AtReturn,
    /// The memory is certain to hold them only directly after the stream has run the copy.
    InStream,
}

/// The kind of call, which determines when the driver has finished with the host memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    Blocking,
    /// Pageable memory is staged before the call returns.
    Async,
    /// A batch guarantees nothing for pageable memory, except for a source that is read during the
    /// call.
    Batch {
        reads_in_stream: bool,
    },
}

struct Shape {
    /// The address and the pitch of the destination, and then of the source.
    sides: [(u64, usize); 2],
    width: usize,
    rows: usize,
}

type Regions = Vec<(Region, HashTime)>;

/// Returns the host regions of a call that has succeeded, and its stream unless the call is
/// blocking.
pub fn host_regions<'a>(call: &DriverCall<'a>) -> Option<(Regions, Option<StreamRef<'a>>)> {
    // SAFETY: CUPTI passes the function's parameters, and the driver has just read what they point
    // to. The program keeps its stream alive until the call returns.
    unsafe {
        let (shape, stream) = match CopyCall::decode(call.function, call.data.functionParams)? {
            CopyCall::Linear(LinearCopy { to, from, len, stream, .. }) => {
                (Shape::linear(to, from, len), stream)
            }
            CopyCall::Strided(StridedCopy { shape: StridedShape::TwoD(shape), stream }) => {
                (Shape::strided(shape.as_ref()?)?, stream)
            }
            CopyCall::Strided(_) => return None,
            CopyCall::Attributed(copy) => {
                return Some((batch_regions(&copy.as_batch())?, Some(copy.stream.handle())));
            }
            CopyCall::Batch(batch) => {
                return Some((batch_regions(&batch)?, Some(batch.stream.handle())));
            }
        };
        let order = if stream.is_async { Order::Async } else { Order::Blocking };
        Some((vec![shape.host_region(order)?], stream.is_async.then(|| stream.handle())))
    }
}

/// # Safety
/// The driver must have accepted the batch, and its call must not have returned.
unsafe fn batch_regions(batch: &BatchCopy) -> Option<Regions> {
    // SAFETY: the driver has just read arrays of these lengths.
    let ((to, from, lens), (attributes, starts)) =
        unsafe { (batch.arrays()?, batch.attribute_arrays()?) };
    let copy = |index: usize| {
        let kind = starts.partition_point(|&start| start <= index).checked_sub(1)?;
        let reads_in_stream = attributes[kind].srcAccessOrder
            == CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
        Shape::linear(to[index], from[index], lens[index])
            .host_region(Order::Batch { reads_in_stream })
    };
    Some((0..to.len()).filter_map(copy).collect())
}

impl Shape {
    fn linear(to: u64, from: u64, len: usize) -> Self {
        Self { sides: [(to, 0), (from, 0)], width: len, rows: 1 }
    }

    fn strided(copy: &CUDA_MEMCPY2D) -> Option<Self> {
        let side = |kind, host: u64, device: u64, x: usize, y: usize, pitch: usize| {
            let start = match kind {
                CUmemorytype::CU_MEMORYTYPE_HOST => host,
                CUmemorytype::CU_MEMORYTYPE_ARRAY => return None,
                _ => device,
            };
            Some((start.checked_add(y.checked_mul(pitch)?.checked_add(x)? as u64)?, pitch))
        };
        let sides = [
            side(
                copy.dstMemoryType,
                copy.dstHost as u64,
                copy.dstDevice,
                copy.dstXInBytes,
                copy.dstY,
                copy.dstPitch,
            )?,
            side(
                copy.srcMemoryType,
                copy.srcHost as u64,
                copy.srcDevice,
                copy.srcXInBytes,
                copy.srcY,
                copy.srcPitch,
            )?,
        ];
        Some(Self { sides, width: copy.WidthInBytes, rows: copy.Height })
    }

    /// Managed memory is not hashed, since reading it would migrate it.
    fn host_region(&self, order: Order) -> Option<(Region, HashTime)> {
        if self.width < MIN_HASHED_WIDTH || self.rows == 0 {
            return None;
        }
        let kind = |side: usize| PointerInfo::of(self.sides[side].0).ok().map(|info| info.kind);
        let (is_upload, host) = match (kind(0)?, kind(1)?) {
            (MemoryKind::Device(_), host) => (true, host),
            (host, MemoryKind::Device(_)) => (false, host),
            _ => return None,
        };
        let (hash_time, reader) = match (host, order) {
            (MemoryKind::Device(_) | MemoryKind::Managed, _) => return None,
            (_, Order::Batch { reads_in_stream: false }) if is_upload => {
                (HashTime::AtReturn, MemoryReader::CHECKED)
            }
            (_, Order::Batch { .. }) | (MemoryKind::Pinned, Order::Async) => {
                (HashTime::InStream, MemoryReader::CHECKED)
            }
            // These reads are checked, since a DMA also works on I/O memory, and on pinned pages
            // that the program has unmapped or protected.
            (MemoryKind::Pinned, _) => (HashTime::AtReturn, MemoryReader::CHECKED),
            // SAFETY: the driver has just copied the whole range with this thread's permissions,
            // and the program is still in that call.
            (MemoryKind::Pageable, _) => (HashTime::AtReturn, unsafe { MemoryReader::direct() }),
        };
        let (start, pitch) = self.sides[usize::from(is_upload)];
        Some((
            Region { start: start as usize, width: self.width, rows: self.rows, pitch, reader },
            hash_time,
        ))
    }
}
