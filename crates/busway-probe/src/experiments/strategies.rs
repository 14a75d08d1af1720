//! The same operation, with its matrices in each kind of memory.

use std::{cmp, hint, slice};

use busway::{
    Engine, Pipeline, Step,
    cuda::{
        DeviceBuffer, DevicePtr, Event, StreamRef,
        cublas::{Cublas, Product},
        sys::CUdevice_attribute,
    },
};
use busway_data::{experiments::Strategy, stats::Timing};

use super::{
    gpu_context::{GpuContext, sample},
    matrices::{Matrices, Operation},
};
use crate::bench::{
    error::{CaseResult, cannot_run, ensure_correct},
    memory::HostMemory,
};

/// A matrix is copied in this many tiles of rows.
const TILES: usize = 8;
/// How many tiles of the left matrix go first, to give the GPU work while the right one arrives. The
/// better count depends on the ratio of compute speed to PCIe bandwidth, so each is tried.
const EARLY: [usize; 2] = [2, 4];
const FLOATS_IN_A_PAGE: usize = 1024;

pub struct Handles<'a> {
    /// There is one handle for each stream.
    pub cublas: [Cublas<'a>; 2],
    pub engine: Engine,
    pub pipeline: Pipeline<'a>,
}

/// Each array of three addresses has the left matrix, the right matrix and the result.
pub struct MatrixJob<'t, 'a> {
    gpu_context: &'t GpuContext<'a>,
    handles: &'t mut Handles<'a>,
    matrices: &'t Matrices,
    buffers: [DeviceBuffer<'a>; 3],
    on_gpu: [DevicePtr; 3],
    result: Vec<f32>,
}

impl<'t, 'a> MatrixJob<'t, 'a> {
    pub fn new(
        gpu_context: &'t GpuContext<'a>,
        handles: &'t mut Handles<'a>,
        matrices: &'t Matrices,
    ) -> CaseResult<Self> {
        let buffer = || DeviceBuffer::new(gpu_context.context, matrices.bytes());
        let (buffers, result) = ([buffer()?, buffer()?, buffer()?], vec![0.0; matrices.left.len()]);
        Ok(Self {
            gpu_context,
            handles,
            matrices,
            on_gpu: buffers.each_ref().map(DeviceBuffer::ptr),
            buffers,
            result,
        })
    }

    /// Returns the times of the H2D copies, the compute, the D2H copy, and their sum.
    pub fn pageable(&mut self) -> CaseResult<[Timing; 4]> {
        self.poison()?;
        let on_host = self.in_pageable();
        let timings = sample(|| {
            let up = self.gpu_context.time(|| self.upload(on_host))?;
            let compute = self.gpu_context.time(|| self.compute(self.on_gpu))?;
            let down = self.gpu_context.time(|| self.download(on_host))?;
            Ok([up, compute, down, up + compute + down])
        })?;
        ensure_correct(self.matrices.is_result(&self.result)).map(|()| timings)
    }

    pub fn by(&mut self, strategy: Strategy) -> CaseResult<Timing> {
        let first = self.time(strategy, EARLY[0])?;
        if strategy != Strategy::Pipeline {
            return Ok(first);
        }
        Ok(cmp::min_by_key(first, self.time(strategy, EARLY[1])?, |timing| timing.median))
    }

    fn time(&mut self, strategy: Strategy, early: usize) -> CaseResult<Timing> {
        self.poison()?;
        let (gpu_context, memory) = (self.gpu_context, self.memory_for(strategy)?);
        let bytes = self.matrices.bytes() as u64;
        let on_host = match &memory {
            Some(memory) => [0, 1, 2].map(|place| memory.span.address + place * bytes),
            None => self.in_pageable(),
        };
        let len = self.result.len();
        // SAFETY: each is a matrix on the host, which nothing else uses while the slice does.
        let floats =
            |place: usize| unsafe { slice::from_raw_parts_mut(on_host[place] as *mut f32, len) };
        if memory.is_some() {
            floats(0).copy_from_slice(&self.matrices.left);
            floats(1).copy_from_slice(&self.matrices.right);
            floats(2).fill(f32::NAN);
        }
        if strategy == Strategy::Resident {
            gpu_context.time(|| self.upload(on_host))?;
        }
        let [timing] = sample(|| {
            if strategy == Strategy::Managed {
                // The inputs migrate to the host, as if it had just written them.
                (0..2).for_each(|place| touch(floats(place)));
            }
            Ok([gpu_context.time(|| match strategy {
                Strategy::Pageable | Strategy::Pinned => {
                    self.upload(on_host)?;
                    self.compute(self.on_gpu)?;
                    self.download(on_host)
                }
                Strategy::ZeroCopy => self.compute(on_host),
                Strategy::Managed => {
                    gpu_context.time(|| self.compute(on_host)).map(|_| touch(floats(2)))
                }
                Strategy::DoubleBuffered => self.on_two_streams(on_host),
                Strategy::Engine => self.through_engine(),
                Strategy::Pipeline => self.through_pipeline(early),
                Strategy::Resident => self.compute(self.on_gpu),
            })?])
        })?;
        if strategy == Strategy::Resident {
            let on_host = self.in_pageable();
            gpu_context.time(|| self.download(on_host))?;
        }
        let result = if memory.is_some() { floats(2) } else { &self.result[..] };
        ensure_correct(self.matrices.is_result(result)).map(|()| timing)
    }

    /// Room for the three matrices, unless they stay in pageable memory.
    fn memory_for(&self, strategy: Strategy) -> CaseResult<Option<HostMemory>> {
        let (len, context) = (3 * self.matrices.bytes(), self.gpu_context.context);
        let migrates = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
        match strategy {
            Strategy::Pinned | Strategy::ZeroCopy | Strategy::DoubleBuffered => {
                HostMemory::pinned(len, 0)
                    .map(Some)
                    .or_else(|_| cannot_run("that much memory cannot be pinned"))
            }
            Strategy::Managed if context.device()?.attribute(migrates)? == 0 => {
                cannot_run("this platform does not migrate managed memory on demand")
            }
            // Oversubscribing device memory can hang a GPU.
            Strategy::Managed if 2 * len > context.free_memory()? => {
                cannot_run("too little device memory is free")
            }
            Strategy::Managed => HostMemory::managed(len).map(Some),
            _ => Ok(None),
        }
    }

    /// Overwrites the buffers with NaN, so that an earlier strategy's result cannot pass the check.
    fn poison(&mut self) -> CaseResult {
        self.result.fill(f32::NAN);
        let poison = |buffer| {
            self.handles.engine.upload(buffer, &self.result, self.gpu_context.streams[0]).map(drop)
        };
        Ok(self.buffers.iter_mut().try_for_each(poison)?)
    }

    fn in_pageable(&mut self) -> [u64; 3] {
        [self.matrices.left.as_ptr(), self.matrices.right.as_ptr(), self.result.as_mut_ptr()]
            .map(|start| start as u64)
    }

    fn upload(&self, on_host: [u64; 3]) -> CaseResult {
        // SAFETY: each side holds a matrix.
        (0..2).try_for_each(|at| unsafe {
            self.gpu_context.copy(self.on_gpu[at], on_host[at], self.matrices.bytes(), 0)
        })
    }

    fn download(&self, on_host: [u64; 3]) -> CaseResult {
        // SAFETY: each side holds a matrix.
        unsafe { self.gpu_context.copy(on_host[2], self.on_gpu[2], self.matrices.bytes(), 0) }
    }

    fn compute(&self, addresses: [DevicePtr; 3]) -> CaseResult {
        let (cublas, size) = (&self.handles.cublas[0], self.matrices.size);
        // SAFETY: each holds a matrix that the GPU can reach.
        Ok(unsafe {
            match self.matrices.operation {
                Operation::Product => cublas.multiply(rows_of(addresses, size, size)),
                Operation::Sum => cublas.add(addresses, size),
            }
        }?)
    }

    /// Copies the right matrix, and then tiles of the left one on alternating streams.
    fn on_two_streams(&self, on_host: [u64; 3]) -> CaseResult {
        let (gpu_context, size, bytes) =
            (self.gpu_context, self.matrices.size, self.matrices.bytes());
        let [left, right, result] = self.on_gpu;
        // SAFETY: each tile is within its matrix on both sides, and the context outlives the event.
        unsafe {
            gpu_context.copy(right, on_host[1], bytes, 0)?;
            let arrived = Event::new(false)?;
            arrived
                .record(gpu_context.streams[0])
                .and_then(|()| StreamRef::wait_for(gpu_context.streams[1], &arrived))?;
            (0..TILES).try_for_each(|tile| {
                let (at, stream) = ((tile * bytes / TILES) as u64, tile % 2);
                gpu_context.copy(left + at, on_host[0] + at, bytes / TILES, stream)?;
                self.handles.cublas[stream].multiply(rows_of(
                    [left + at, right, result + at],
                    size / TILES,
                    size,
                ))?;
                gpu_context.copy(on_host[2] + at, result + at, bytes / TILES, stream)
            })
        }
    }

    fn through_engine(&mut self) -> CaseResult {
        let (engine, stream) = (&self.handles.engine, self.gpu_context.streams[0]);
        engine.upload(&mut self.buffers[0], &self.matrices.left, stream)?;
        engine.upload(&mut self.buffers[1], &self.matrices.right, stream)?;
        self.compute(self.on_gpu)?;
        Ok(engine.download(&mut self.result, &self.buffers[2], stream).map(drop)?)
    }

    /// Waiting for the whole right matrix would leave the GPU idle for a third of the copying. So the
    /// first tiles of the result are summed up as its tiles arrive.
    fn through_pipeline(&mut self, early: usize) -> CaseResult {
        let Handles { cublas: [cublas, _], pipeline, .. } = self.handles;
        let (gpu_context, size, [left, right, result]) =
            (self.gpu_context, self.matrices.size, self.on_gpu);
        let (rows, tile, tile_bytes) =
            (size / TILES, size * size / TILES, self.matrices.bytes() / TILES);
        let at = |tile: usize| (tile * tile_bytes) as u64;
        let (first_in, later_in) = self.matrices.left.split_at(early * tile);
        let (first_out, later_out) = self.result.split_at_mut(early * tile);
        let inputs =
            [first_in, &self.matrices.right, later_in].into_iter().flat_map(|it| it.chunks(tile));
        // The first tiles of the result are complete once the right matrix's last tile has arrived.
        let outputs = (1..early + TILES).map(|_| &mut [][..]).chain([first_out]);
        let outputs = outputs.chain(later_out.chunks_mut(tile));
        // SAFETY: each tile is within its matrix, and a step's own are as long as its slices.
        let compute = |step: Step<'_>| unsafe {
            match step.index.checked_sub(early) {
                None => gpu_context.copy(left + at(step.index), step.input, tile_bytes, 0),
                Some(part @ ..TILES) => {
                    let columns = left + (part * rows * size_of::<f32>()) as u64;
                    let whole = rows_of([columns, step.input, result], early * rows, size);
                    cublas.multiply(Product { depth: rows, accumulates: part > 0, ..whole })?;
                    gpu_context.copy(right + at(part), step.input, tile_bytes, 0)?;
                    match step.output_len {
                        0 => Ok(()),
                        _ => gpu_context.copy(step.output, result, early * tile_bytes, 0),
                    }
                }
                _ => Ok(cublas.multiply(rows_of([step.input, right, step.output], rows, size))?),
            }
        };
        pipeline.run(inputs.zip(outputs), gpu_context.streams[0], compute)
    }
}

fn rows_of([left, right, result]: [DevicePtr; 3], rows: usize, size: usize) -> Product {
    Product { left, right, result, rows, depth: size, stride: size, accumulates: false }
}

/// Migrates each page of managed memory to the host.
fn touch(floats: &mut [f32]) {
    floats.iter_mut().step_by(FLOATS_IN_A_PAGE).for_each(|value| *value = hint::black_box(*value));
}
