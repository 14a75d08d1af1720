//! Which host memory a call copies to or from a GPU, and when that holds the bytes that cross.

use busway_cuda::{
    MemoryKind, PointerInfo, StreamRef,
    copies::{BatchCopy, CopyCall, LinearCopy, StridedCopy, StridedShape},
    sys::{CUDA_MEMCPY2D, CUmemcpySrcAccessOrder, CUmemorytype},
};

use super::hash::Region;
use crate::{driver_call::DriverCall, peek::Peek};

/// Of a copy or a row. Which small values are equal would give them away, as it does a simple cipher.
const SMALLEST: usize = 4 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Final {
    /// As the call returns.
    Now,
    /// Only just after its stream has run the copy.
    InStream,
}

/// What the call's kind says of when the driver is done with the host's side.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    Blocking,
    /// Pageable memory is staged before the call returns.
    Async,
    /// Promises nothing of pageable memory, unless it is a source that is read during the call.
    Batch {
        reads_in_stream: bool,
    },
}

struct Shape {
    /// The destination and the source, each with the step between its rows.
    sides: [(u64, usize); 2],
    width: usize,
    rows: usize,
}

type Copies = Vec<(Region, Final)>;

/// For a call that has succeeded. A blocking one has no stream.
pub fn of<'a>(call: &DriverCall<'a>) -> Option<(Copies, Option<StreamRef<'a>>)> {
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
            CopyCall::Batch(batch) => {
                return Some((of_batch(&batch)?, Some(batch.stream.handle())));
            }
        };
        let order = if stream.is_async { Order::Async } else { Order::Blocking };
        Some((vec![shape.host_side(order)?], stream.is_async.then(|| stream.handle())))
    }
}

/// # Safety
/// The driver must have accepted the batch, and its call must not have returned.
unsafe fn of_batch(batch: &BatchCopy) -> Option<Copies> {
    // SAFETY: the driver has just read arrays of these lengths.
    let ((to, from, lens), (attributes, starts)) =
        unsafe { (batch.arrays()?, batch.attribute_arrays()?) };
    let copy = |index: usize| {
        let kind = starts.partition_point(|&start| start <= index).checked_sub(1)?;
        let reads_in_stream = attributes[kind].srcAccessOrder
            == CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
        Shape::linear(to[index], from[index], lens[index])
            .host_side(Order::Batch { reads_in_stream })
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

    /// Managed memory is left alone, since reading it would move it.
    fn host_side(&self, order: Order) -> Option<(Region, Final)> {
        if self.width < SMALLEST || self.rows == 0 {
            return None;
        }
        let kind = |side: usize| PointerInfo::of(self.sides[side].0).ok().map(|info| info.kind);
        let (is_upload, host) = match (kind(0)?, kind(1)?) {
            (MemoryKind::Device(_), host) => (true, host),
            (host, MemoryKind::Device(_)) => (false, host),
            _ => return None,
        };
        let (moment, peek) = match (host, order) {
            (MemoryKind::Device(_) | MemoryKind::Managed, _) => return None,
            (_, Order::Batch { reads_in_stream: false }) if is_upload => {
                (Final::Now, Peek::CHECKED)
            }
            (_, Order::Batch { .. }) | (MemoryKind::Pinned, Order::Async) => {
                (Final::InStream, Peek::CHECKED)
            }
            // A DMA also reaches pages that the program has unmapped or protected, and I/O memory.
            (MemoryKind::Pinned, _) => (Final::Now, Peek::CHECKED),
            // SAFETY: the driver has just copied all of it with this thread's rights, and the program
            // is still in that call.
            (MemoryKind::Pageable, _) => (Final::Now, unsafe { Peek::direct() }),
        };
        let (start, pitch) = self.sides[usize::from(is_upload)];
        Some((
            Region { start: start as usize, width: self.width, rows: self.rows, pitch, peek },
            moment,
        ))
    }
}
