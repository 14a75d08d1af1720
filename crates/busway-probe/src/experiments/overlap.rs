//! The CPU prepares each batch and the GPU computes it, at ratios of their times from 1:16 to 16:1.

use std::{
    cell::Cell,
    hint,
    time::{Duration, Instant},
};

use busway::cuda::{DeviceBuffer, Event, kernels::Kernels};
use busway_data::experiments::Balance;

use super::lab::{Lab, sample, summarise};
use crate::bench::{
    error::{Outcome, ensure_right},
    memory::HostMemory,
};

const RATIOS: [[u32; 2]; 9] =
    [[1, 16], [1, 8], [1, 4], [1, 2], [1, 1], [2, 1], [4, 1], [8, 1], [16, 1]];
/// Of the slower side, for one batch.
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
    lab: &'a Lab<'a>,
    kernels: Kernels<'a>,
    /// Two batches each.
    on_host: HostMemory,
    on_gpu: DeviceBuffer<'a>,
    /// Its own address, for a kernel to follow; a place for where that ends; and a flag for wrong bytes.
    words: DeviceBuffer<'a>,
    seed: Cell<u32>,
    cpu_time: Duration,
    gpu_steps: usize,
}

pub fn run(lab: &Lab<'_>) -> Outcome<Vec<Balance>> {
    let mut words = DeviceBuffer::new(lab.context, 24)?;
    words.write([words.ptr(), 0, 0].map(u64::to_le_bytes).as_flattened())?;
    let mut bench = Bench {
        lab,
        kernels: Kernels::load(lab.context)?,
        on_host: HostMemory::pinned(2 * BATCH, 0)?,
        on_gpu: DeviceBuffer::new(lab.context, 2 * BATCH)?,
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
        (lab.progress)(done, RATIOS.len(), "overlap");
        let [cpu, gpu] = ratio.map(|part| f64::from(part) / f64::from(ratio[0].max(ratio[1])));
        (bench.cpu_time, bench.gpu_steps) =
            (LONGEST.mul_f64(cpu), (steps_in_longest * gpu) as usize);
        let alone = (0..2 * TURNS).map(|_| bench.steps_alone()).collect::<Outcome<Vec<_>>>()?;
        let time = |mode| lab.time(|| bench.all_batches(mode));
        let turn =
            |_| Ok([time(Mode::Serial)?, time(Mode::Interleaved)?, time(Mode::DoubleBuffered)?]);
        let [serial, interleaved, double_buffered] =
            summarise(&(0..TURNS).map(turn).collect::<Outcome<Vec<_>>>()?);
        let [cpu, copy, gpu] = summarise(&alone);
        balances.push(Balance {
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
    ensure_right(words[16..] == [0; 8]).map(|()| balances)
}

impl Bench<'_> {
    /// Writes new contents, and stays busy for the rest of the CPU's time.
    fn prepare(&self, slot: usize) -> Outcome {
        let started = Instant::now();
        self.seed.set(self.seed.get() + 1);
        self.on_host.span.part(slot * BATCH, BATCH).fill_on_this_thread(self.seed.get());
        while started.elapsed() < self.cpu_time {
            hint::spin_loop();
        }
        Ok(())
    }

    fn upload(&self, slot: usize, stream: usize) -> Outcome {
        let at = (slot * BATCH) as u64;
        // SAFETY: each side holds two batches.
        unsafe {
            self.lab.copy(self.on_gpu.ptr() + at, self.on_host.span.address + at, BATCH, stream)
        }
    }

    /// Stays busy for the GPU's time, and only then checks the batch, so that an early reuse shows.
    fn compute(&self, slot: usize) -> Outcome {
        let (words, batch, stream) =
            (self.words.ptr(), self.on_gpu.ptr() + (slot * BATCH) as u64, self.lab.streams[0]);
        // SAFETY: the ranges are within our buffers.
        unsafe {
            self.kernels.chase(words, self.gpu_steps, 0, words + 8, stream)?;
            Ok(self.kernels.check(batch, BATCH, self.seed.get(), words + 16, stream)?)
        }
    }

    fn steps_alone(&self) -> Outcome<[Duration; 3]> {
        let lab = self.lab;
        Ok([
            lab.time(|| self.prepare(0))?,
            lab.time(|| self.upload(0, 0))?,
            lab.time(|| self.compute(0))?,
        ])
    }

    fn all_batches(&self, mode: Mode) -> Outcome {
        let streams = self.lab.streams;
        // SAFETY: the lab's context outlives them.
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
