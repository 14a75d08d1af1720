//! One GPU's streams, kernels and buffers, and the verified copy that most cases time.

use std::{
    slice,
    sync::{
        Barrier,
        atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
    },
    thread,
};

use busway::{
    Direction, Engine, Transfer, Waiting,
    cuda::{
        Context, DeviceBuffer, PrimaryContext, Stream, StreamRef, call, kernels::Kernels,
        sys::CUresult,
    },
};

use busway_data::cases::{DOWN_PINNED, UP_PINNED};

use super::{
    error::{CaseResult, ensure_correct},
    memory::{Access, HostMemory, Span},
    runner::CaseRunner,
    sampling::{StreamTimer, Times, timed},
};
use crate::plan::Sizes;

const MIB: usize = 1 << 20;
const LARGEST: usize = 1 << 30;
const DEFAULT_SIZE: usize = 256 * MIB;
/// The small-copy and latency cases need this much.
const MIN_BUFFER: usize = 4 * MIB;

#[derive(Debug, Clone, Copy)]
pub enum CopyMethod {
    CopyEngine,
    Kernel,
    Engine(Direction),
    /// A peer-to-peer copy to another GPU's context.
    Peer(Context),
}

#[derive(Debug, Clone, Copy)]
pub struct CopyOp {
    pub method: CopyMethod,
    pub to: Span,
    pub from: Span,
}

pub struct Fixture<'c> {
    pub index: usize,
    pub context: &'c PrimaryContext,
    pub kernels: Kernels<'c>,
    /// The size of a case that is measured at a single size.
    pub size: usize,
    /// The sizes of a case that sweeps over them.
    pub curve: Vec<usize>,
    /// The size of a case within device memory, which must be far over the GPU's cache.
    pub device_size: usize,
    /// One stream has the timed work, and the other has the background load.
    streams: [Stream<'c>; 2],
    buffers: [DeviceBuffer<'c>; 2],
    engine: Engine,
    /// The timer's gate is at offset 0, and a kernel's result is at offset 64.
    pinned_words: HostMemory,
    pinned: CaseResult<HostMemory>,
}

impl<'c> Fixture<'c> {
    pub fn new(
        index: usize,
        context: &'c PrimaryContext,
        sizes: Sizes,
        host_share: usize,
        runner: &CaseRunner<'_>,
    ) -> CaseResult<Self> {
        let _current = context.enter()?;
        let fitted = |wanted: usize, room: usize| {
            if wanted <= room { wanted } else { 1 << room.max(MIN_BUFFER).ilog2() }
        };
        let (usual, largest) = match sizes {
            Sizes::Sweep => (DEFAULT_SIZE, LARGEST),
            Sizes::One(bytes) => {
                ((bytes.0 as usize).next_multiple_of(4), (bytes.0 as usize).next_multiple_of(4))
            }
            Sizes::Quick => (DEFAULT_SIZE, DEFAULT_SIZE),
        };
        let device_size = fitted(
            if sizes == Sizes::Quick { LARGEST } else { largest },
            context.free_memory()? / 4,
        );
        let buffer = || DeviceBuffer::new(context, device_size.max(MIN_BUFFER));
        let mut fixture = Self {
            index,
            context,
            kernels: Kernels::load(context)?,
            size: 0,
            curve: Vec::new(),
            device_size,
            streams: [Stream::new(context)?, Stream::new(context)?],
            buffers: [buffer()?, buffer()?],
            engine: Engine::new(**context)?,
            pinned_words: HostMemory::pinned(4096, 0)?,
            pinned: super::error::cannot_run("not yet allocated"),
        };
        let largest = fitted(
            if sizes == Sizes::Quick { fixture.quick_size()? } else { largest },
            host_share.min(device_size),
        );
        let draws_pinned_curve = runner.wants(UP_PINNED) || runner.wants(DOWN_PINNED);
        fixture.pinned = pin(
            if draws_pinned_curve { largest } else { usual.min(largest) }.max(MIN_BUFFER),
            0,
            runner,
        );
        fixture.size =
            usual.min(largest).min(fixture.pinned().map_or(largest, |pinned| pinned.len));
        let steps = (1..)
            .map(|step| 1 << (2 * step))
            .take_while(|&len| len < largest && sizes == Sizes::Sweep);
        fixture.curve =
            steps.chain([if sizes == Sizes::Sweep { largest } else { fixture.size }]).collect();
        Ok(fixture)
    }

    /// Picks a size at which even a link with a hundredth of the usual bandwidth is checked in
    /// seconds.
    fn quick_size(&self) -> CaseResult<usize> {
        let Ok(trial) = HostMemory::pinned(MIN_BUFFER, 0) else { return Ok(DEFAULT_SIZE) };
        let upload = CopyOp {
            method: CopyMethod::CopyEngine,
            to: self.device(0).first(MIN_BUFFER)?,
            from: trial.span,
        };
        let once = || {
            timed(|| {
                self.enqueue(upload, self.stream())
                    .and_then(|()| Ok(self.stream().synchronize()?))
            })
        };
        let seconds =
            [once()?, once()?, once()?].into_iter().min().unwrap_or_default().as_secs_f64();
        // A link that is leaving its power-saving state seems slower than it is, so this rounds up.
        Ok(((0.02 / seconds * MIN_BUFFER as f64) as usize)
            .clamp(2 * MIN_BUFFER, DEFAULT_SIZE)
            .next_power_of_two())
    }

    pub fn stream(&self) -> StreamRef<'_> {
        self.streams[0].handle()
    }

    pub fn timer(&self) -> StreamTimer<'_> {
        StreamTimer {
            stream: self.stream(),
            // SAFETY: the pinned buffer is aligned, and the host touches this word only atomically.
            gate: unsafe { AtomicU32::from_ptr(self.pinned_words.span.address as *mut u32) },
        }
    }

    pub fn device(&self, which: usize) -> Span {
        Span {
            address: self.buffers[which].ptr(),
            len: self.buffers[which].len(),
            access: Access::Gpu,
        }
    }

    pub fn pinned(&self) -> CaseResult<Span> {
        self.pinned.as_ref().map(|memory| memory.span).map_err(Clone::clone)
    }

    /// Runs a kernel that leaves 64 bits at the address it is given, zero at first, and reads them.
    pub fn with_kernel_result<T>(
        &self,
        launch: impl FnOnce(u64) -> CaseResult<T>,
    ) -> CaseResult<(T, u64)> {
        let answer = (self.pinned_words.span.address + 64) as *mut u64;
        // SAFETY: the word is ours, and no kernel runs when we touch it.
        unsafe {
            answer.write_volatile(0);
            let result = launch(answer as u64)?;
            self.stream().synchronize()?;
            Ok((result, answer.read_volatile()))
        }
    }

    /// Gives a span a pattern that nothing has held before, and returns its seed.
    pub fn fill(&self, span: Span) -> CaseResult<u32> {
        let seed = fastrand::u32(..);
        if span.access == Access::Gpu {
            // SAFETY: the spans outlive the case, which waits for its stream.
            unsafe { self.kernels.fill(span.address, span.len, seed, self.stream()) }?;
            self.stream().synchronize()?;
        } else {
            span.fill_on_cpu(seed);
        }
        Ok(seed)
    }

    pub fn verify(&self, span: Span, seed: u32) -> CaseResult {
        if span.access != Access::Gpu {
            return ensure_correct(span.verify_on_cpu(seed));
        }
        let _current = self.context.enter()?;
        let check = |differs| {
            // SAFETY: the spans outlive the case, which waits for its stream.
            Ok(unsafe { self.kernels.check(span.address, span.len, seed, differs, self.stream()) }?)
        };
        ensure_correct(self.with_kernel_result(check)?.1 == 0)
    }

    pub fn enqueue(
        &self,
        CopyOp { method, to, from }: CopyOp,
        stream: StreamRef<'_>,
    ) -> CaseResult {
        let (len, raw) = (from.len, stream.as_raw());
        // SAFETY: the spans outlive the case, which waits for its stream.
        unsafe {
            match method {
                CopyMethod::CopyEngine => call!(cuMemcpyAsync(to.address, from.address, len, raw)),
                CopyMethod::Kernel => self.kernels.copy(to.address, from.address, len, stream),
                CopyMethod::Peer(peer) => call!(cuMemcpyPeerAsync(
                    to.address,
                    peer.as_raw(),
                    from.address,
                    self.context.as_raw(),
                    len,
                    raw
                )),
                CopyMethod::Engine(direction) => {
                    let (host, device) =
                        if direction == Direction::Upload { (from, to) } else { (to, from) };
                    let (host, device) = (host.address as *mut u8, device.address);
                    self.engine
                        .copy(Transfer {
                            direction,
                            host,
                            device,
                            len,
                            stream,
                            waiting: Waiting::Allowed,
                        })
                        .map(drop)
                }
            }
        }?;
        Ok(())
    }

    /// Times a copy. `verifier` checks the result, and must be able to access the destination.
    pub fn measure_for(&self, verifier: &Fixture<'_>, step: CopyOp) -> CaseResult<Times> {
        let _current = self.context.enter()?;
        let seed = self.fill(step.from)?;
        let work = || self.enqueue(step, self.stream());
        // A copy that the driver stages blocks, so it would deadlock behind the timer's gate.
        let may_block = matches!(step.method, CopyMethod::Peer(_))
            || [step.to, step.from].iter().any(|span| span.access == Access::Pageable);
        let times = if may_block {
            self.timer().blocking(|| Ok(()), work)
        } else {
            self.timer().queued(work)
        }?;
        verifier.verify(step.to, seed).map(|()| times)
    }

    pub fn measure(&self, step: CopyOp) -> CaseResult<Times> {
        self.measure_for(self, step)
    }

    /// An H2D or D2H copy of `len` bytes, with one of the two device buffers.
    pub fn host_device_copy(
        &self,
        method: CopyMethod,
        direction: Direction,
        host: Span,
        buffer: usize,
        len: usize,
    ) -> CaseResult<CopyOp> {
        let (host, device) = (host.first(len)?, self.device(buffer).first(len)?);
        let method =
            if let CopyMethod::Engine(_) = method { CopyMethod::Engine(direction) } else { method };
        Ok(if direction == Direction::Upload {
            CopyOp { method, to: device, from: host }
        } else {
            CopyOp { method, to: host, from: device }
        })
    }

    /// Runs `work` while this GPU repeats a copy.
    pub fn under_load<T>(
        &self,
        load: CopyOp,
        work: impl FnOnce() -> CaseResult<T>,
    ) -> CaseResult<T> {
        under_loads(slice::from_ref(&(self, load)), work)
    }
}

/// Runs `work` while each GPU repeats its copy, on a thread of its own.
pub fn under_loads<T>(
    loads: &[(&Fixture<'_>, CopyOp)],
    work: impl FnOnce() -> CaseResult<T>,
) -> CaseResult<T> {
    let (started, is_over) = (Barrier::new(loads.len() + 1), AtomicBool::new(false));
    let repeat = |&(fixture, load): &(&Fixture<'_>, CopyOp)| {
        let (current, stream) = (fixture.context.enter(), fixture.streams[1].handle());
        let round = || {
            fixture.enqueue(load, stream)?;
            Ok(stream.synchronize()?)
        };
        let mut outcome: CaseResult =
            current.as_ref().map_err(|error| error.clone().into()).and_then(|_| round());
        started.wait();
        while outcome.is_ok() && !is_over.load(SeqCst) {
            outcome = round();
        }
        outcome
    };
    thread::scope(|scope| {
        let threads: Vec<_> = loads.iter().map(|load| scope.spawn(|| repeat(load))).collect();
        started.wait();
        let result = work();
        is_over.store(true, SeqCst);
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a load does not panic"))
            .and(result)
    })
}

/// Pins as much of `len` as the platform allows.
pub fn pin(mut len: usize, flags: u32, runner: &CaseRunner<'_>) -> CaseResult<HostMemory> {
    loop {
        match HostMemory::pinned(len, flags) {
            Err(error) if error.code() == Some(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
                runner.note_refused_pin(len);
                len = len.next_power_of_two() / 2;
                if len < MIN_BUFFER {
                    return Err(error.into());
                }
            }
            result => return Ok(result?),
        }
    }
}
