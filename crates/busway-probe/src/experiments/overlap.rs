//! The CPU prepares each batch and the GPU computes it, at ratios of their times from 1:16 to 16:1.

use std::{
    cell::Cell,
    hint,
    time::{Duration, Instant},
};

use busway::cuda::{DeviceBuffer, Event, kernels::Kernels};
use busway_data::experiments::OverlapTimes;

use super::gpu_context::{GpuContext, sample, summarise};
use crate::bench::{
    error::{CaseResult, ensure_correct},
    memory::HostMemory,
};

const RATIOS: [[u32; 2]; 9] =
    [[1, 16], [1, 8], [1, 4], [1, 2], [1, 1], [2, 1], [4, 1], [8, 1], [16, 1]];
/// The time that the slower processor takes for one batch.
const LONGEST: Duration = Duration::from_millis(4);
const BATCH: usize = 1 << 20;
const BATCHES: usize = 12;
const TURNS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    /// Each step waits for the last.
    Serial,
    /// One buffer, which the CPU refills once it has been uploaded.
    Interleaved,
    /// Two buffers, and a stream for the copies.
    DoubleBuffered,
}

struct Bench<'a> {
    gpu_context: &'a GpuContext<'a>,
    kernels: Kernels<'a>,
    /// This buffer and the next each hold two batches.
    on_host: HostMemory,
    on_gpu: DeviceBuffer<'a>,
    /// Three words: a pointer to itself for a kernel to chase, the chase's result, and a mismatch
    /// flag.
    words: DeviceBuffer<'a>,
    seed: Cell<u32>,
    cpu_time: Duration,
    gpu_steps: usize,
}

pub fn run(gpu_context: &GpuContext<'_>) -> CaseResult<Vec<OverlapTimes>> {
    let mut words = DeviceBuffer::new(gpu_context.context, 24)?;
    words.write([words.ptr(), 0, 0].map(u64::to_le_bytes).as_flattened())?;
    let mut bench = Bench {
        gpu_context,
        kernels: Kernels::load(gpu_context.context)?,
        on_host: HostMemory::pinned(2 * BATCH, 0)?,
        on_gpu: DeviceBuffer::new(gpu_context.context, 2 * BATCH)?,
        words,
        seed: Cell::new(0),
        cpu_time: Duration::ZERO,
        gpu_steps: 20_000,
    };
    let [.., trial] = sample(|| bench.steps_alone())?;
    let steps_in_longest =
        bench.gpu_steps as f64 * LONGEST.as_nanos() as f64 / trial.median.0.max(1) as f64;

    let mut balances = Vec::new();
    for (done, ratio) in RATIOS.into_iter().enumerate() {
        (gpu_context.progress)(done, RATIOS.len(), "overlap");
        let [cpu, gpu] = ratio.map(|part| f64::from(part) / f64::from(ratio[0].max(ratio[1])));
        (bench.cpu_time, bench.gpu_steps) =
            (LONGEST.mul_f64(cpu), (steps_in_longest * gpu) as usize);
        let alone = (0..2 * TURNS).map(|_| bench.steps_alone()).collect::<CaseResult<Vec<_>>>()?;
        let time = |mode| gpu_context.time(|| bench.all_batches(mode));
        let turn =
            |_| Ok([time(Mode::Serial)?, time(Mode::Interleaved)?, time(Mode::DoubleBuffered)?]);
        let [serial, interleaved, double_buffered] =
            summarise(&(0..TURNS).map(turn).collect::<CaseResult<Vec<_>>>()?);
        let [cpu, copy, gpu] = summarise(&alone);
        balances.push(OverlapTimes {
            ratio,
            batches: BATCHES as u32,
            cpu,
            copy,
            gpu,
            serial,
            interleaved,
            double_buffered,
        });
    }
    let mut words = [0; 24];
    bench.words.read(&mut words)?;
    ensure_correct(words[16..] == [0; 8]).map(|()| balances)
}

impl Bench<'_> {
    /// Writes new contents, and stays busy for the rest of the CPU's time.
    fn prepare(&self, slot: usize) -> CaseResult {
        let started = Instant::now();
        self.seed.set(self.seed.get() + 1);
        self.on_host.span.part(slot * BATCH, BATCH).fill_on_this_thread(self.seed.get());
        while started.elapsed() < self.cpu_time {
            hint::spin_loop();
        }
        Ok(())
    }

    fn upload(&self, slot: usize, stream: usize) -> CaseResult {
        let at = (slot * BATCH) as u64;
        // SAFETY: each side holds two batches.
        unsafe {
            self.gpu_context.copy(
                self.on_gpu.ptr() + at,
                self.on_host.span.address + at,
                BATCH,
                stream,
            )
        }
    }

    /// Stays busy for the GPU's time, and only then checks the batch, so that an early reuse shows.
    fn compute(&self, slot: usize) -> CaseResult {
        let (words, batch, stream) = (
            self.words.ptr(),
            self.on_gpu.ptr() + (slot * BATCH) as u64,
            self.gpu_context.streams[0],
        );
        // SAFETY: the ranges are within our buffers.
        unsafe {
            self.kernels.chase(words, self.gpu_steps, 0, words + 8, stream)?;
            Ok(self.kernels.check(batch, BATCH, self.seed.get(), words + 16, stream)?)
        }
    }

    fn steps_alone(&self) -> CaseResult<[Duration; 3]> {
        let gpu_context = self.gpu_context;
        Ok([
            gpu_context.time(|| self.prepare(0))?,
            gpu_context.time(|| self.upload(0, 0))?,
            gpu_context.time(|| self.compute(0))?,
        ])
    }

    fn all_batches(&self, mode: Mode) -> CaseResult {
        let streams = self.gpu_context.streams;
        // SAFETY: the context outlives the events.
        let event = || unsafe { Event::new(false) };
        let (uploaded, computed) = ([event()?, event()?], [event()?, event()?]);
        for batch in 0..BATCHES {
            let (slot, copies) = if mode == Mode::DoubleBuffered { (batch % 2, 1) } else { (0, 0) };
            if mode == Mode::Serial { &computed[slot] } else { &uploaded[slot] }.synchronize()?;
            self.prepare(slot)?;
            streams[copies].wait_for(&computed[slot])?;
            self.upload(slot, copies)?;
            uploaded[slot].record(streams[copies])?;
            streams[0].wait_for(&uploaded[slot])?;
            self.compute(slot)?;
            computed[slot].record(streams[0])?;
        }
        Ok(())
    }
}
