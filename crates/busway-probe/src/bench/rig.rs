//! One GPU's streams, kernels and buffers, and the verified move that most cases are made of.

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
    error::{Outcome, ensure_right},
    log::Log,
    memory::{HostMemory, Reach, Span},
    sampling::{Stopwatch, Times, timed},
};
use crate::plan::Sizes;

const MIB: usize = 1 << 20;
const LARGEST: usize = 1 << 30;
const USUAL: usize = 256 * MIB;
/// The small-copy and latency cases need this much.
const LEAST_BUFFER: usize = 4 * MIB;

#[derive(Debug, Clone, Copy)]
pub enum Mover {
    CopyEngine,
    Kernel,
    Engine(Direction),
    /// To another GPU's context.
    Peer(Context),
}

#[derive(Debug, Clone, Copy)]
pub struct Move {
    pub mover: Mover,
    pub to: Span,
    pub from: Span,
}

pub struct Rig<'c> {
    pub index: usize,
    pub context: &'c PrimaryContext,
    pub kernels: Kernels<'c>,
    /// The size of a case that has one.
    pub size: usize,
    /// The sizes of a case that draws a curve.
    pub curve: Vec<usize>,
    /// The size of a case within device memory, which must be far over the GPU's cache.
    pub device_size: usize,
    /// For the timed work, and for the load beside it.
    streams: [Stream<'c>; 2],
    buffers: [DeviceBuffer<'c>; 2],
    engine: Engine,
    /// The stopwatch's gate, and at 64 bytes a kernel's answer.
    mailbox: HostMemory,
    pinned: Outcome<HostMemory>,
}

impl<'c> Rig<'c> {
    pub fn new(
        index: usize,
        context: &'c PrimaryContext,
        sizes: Sizes,
        host_share: usize,
        log: &Log<'_>,
    ) -> Outcome<Self> {
        let _current = context.enter()?;
        let fitted = |wanted: usize, room: usize| {
            if wanted <= room { wanted } else { 1 << room.max(LEAST_BUFFER).ilog2() }
        };
        let (usual, largest) = match sizes {
            Sizes::Sweep => (USUAL, LARGEST),
            Sizes::One(bytes) => {
                ((bytes.0 as usize).next_multiple_of(4), (bytes.0 as usize).next_multiple_of(4))
            }
            Sizes::Quick => (USUAL, USUAL),
        };
        let device_size = fitted(
            if sizes == Sizes::Quick { LARGEST } else { largest },
            context.free_memory()? / 4,
        );
        let buffer = || DeviceBuffer::new(context, device_size.max(LEAST_BUFFER));
        let mut rig = Self {
            index,
            context,
            kernels: Kernels::load(context)?,
            size: 0,
            curve: Vec::new(),
            device_size,
            streams: [Stream::new(context)?, Stream::new(context)?],
            buffers: [buffer()?, buffer()?],
            engine: Engine::new(**context)?,
            mailbox: HostMemory::pinned(4096, 0)?,
            pinned: super::error::cannot("not yet allocated"),
        };
        let largest = fitted(
            if sizes == Sizes::Quick { rig.quick_size()? } else { largest },
            host_share.min(device_size),
        );
        let draws_pinned_curve = log.wants(UP_PINNED) || log.wants(DOWN_PINNED);
        rig.pinned = pin(
            if draws_pinned_curve { largest } else { usual.min(largest) }.max(LEAST_BUFFER),
            0,
            log,
        );
        rig.size = usual.min(largest).min(rig.pinned().map_or(largest, |pinned| pinned.len));
        let steps = (1..)
            .map(|step| 1 << (2 * step))
            .take_while(|&len| len < largest && sizes == Sizes::Sweep);
        rig.curve = steps.chain([if sizes == Sizes::Sweep { largest } else { rig.size }]).collect();
        Ok(rig)
    }

    /// So that even a link at a hundredth of the usual rate is checked in seconds.
    fn quick_size(&self) -> Outcome<usize> {
        let Ok(trial) = HostMemory::pinned(LEAST_BUFFER, 0) else { return Ok(USUAL) };
        let upload = Move {
            mover: Mover::CopyEngine,
            to: self.device(0).first(LEAST_BUFFER)?,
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
        // A link that is still waking seems slower than it is, so this errs on the large side.
        Ok(((0.02 / seconds * LEAST_BUFFER as f64) as usize)
            .clamp(2 * LEAST_BUFFER, USUAL)
            .next_power_of_two())
    }

    pub fn stream(&self) -> StreamRef<'_> {
        self.streams[0].handle()
    }

    pub fn stopwatch(&self) -> Stopwatch<'_> {
        Stopwatch {
            stream: self.stream(),
            // SAFETY: the mailbox is aligned, and the host touches this word only atomically.
            gate: unsafe { AtomicU32::from_ptr(self.mailbox.span.address as *mut u32) },
        }
    }

    pub fn device(&self, which: usize) -> Span {
        Span {
            address: self.buffers[which].ptr(),
            len: self.buffers[which].len(),
            reach: Reach::Gpu,
        }
    }

    pub fn pinned(&self) -> Outcome<Span> {
        self.pinned.as_ref().map(|memory| memory.span).map_err(Clone::clone)
    }

    /// Runs a kernel that leaves 64 bits at the address it is given, zero at first, and reads them.
    pub fn answer_of<T>(&self, launch: impl FnOnce(u64) -> Outcome<T>) -> Outcome<(T, u64)> {
        let answer = (self.mailbox.span.address + 64) as *mut u64;
        // SAFETY: the word is ours, and no kernel runs when we touch it.
        unsafe {
            answer.write_volatile(0);
            let result = launch(answer as u64)?;
            self.stream().synchronize()?;
            Ok((result, answer.read_volatile()))
        }
    }

    /// Gives a span a pattern that nothing has held before, and returns its seed.
    pub fn fill(&self, span: Span) -> Outcome<u32> {
        let seed = fastrand::u32(..);
        if span.reach == Reach::Gpu {
            // SAFETY: the spans outlive the case, which waits for its stream.
            unsafe { self.kernels.fill(span.address, span.len, seed, self.stream()) }?;
            self.stream().synchronize()?;
        } else {
            span.fill_on_cpu(seed);
        }
        Ok(seed)
    }

    pub fn verify(&self, span: Span, seed: u32) -> Outcome {
        if span.reach != Reach::Gpu {
            return ensure_right(span.holds_on_cpu(seed));
        }
        let _current = self.context.enter()?;
        let check = |differs| {
            // SAFETY: the spans outlive the case, which waits for its stream.
            Ok(unsafe { self.kernels.check(span.address, span.len, seed, differs, self.stream()) }?)
        };
        ensure_right(self.answer_of(check)?.1 == 0)
    }

    pub fn enqueue(&self, Move { mover, to, from }: Move, stream: StreamRef<'_>) -> Outcome {
        let (len, raw) = (from.len, stream.as_raw());
        // SAFETY: the spans outlive the case, which waits for its stream.
        unsafe {
            match mover {
                Mover::CopyEngine => call!(cuMemcpyAsync(to.address, from.address, len, raw)),
                Mover::Kernel => self.kernels.copy(to.address, from.address, len, stream),
                Mover::Peer(peer) => call!(cuMemcpyPeerAsync(
                    to.address,
                    peer.as_raw(),
                    from.address,
                    self.context.as_raw(),
                    len,
                    raw
                )),
                Mover::Engine(direction) => {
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

    /// Times a move, and has `judge`, the rig that can reach its destination, check it.
    pub fn measure_for(&self, judge: &Rig<'_>, step: Move) -> Outcome<Times> {
        let _current = self.context.enter()?;
        let seed = self.fill(step.from)?;
        let work = || self.enqueue(step, self.stream());
        // A copy that the driver stages would never return from behind the gate.
        let may_block = matches!(step.mover, Mover::Peer(_))
            || [step.to, step.from].iter().any(|span| span.reach == Reach::Pageable);
        let times = if may_block {
            self.stopwatch().blocking(|| Ok(()), work)
        } else {
            self.stopwatch().queued(work)
        }?;
        judge.verify(step.to, seed).map(|()| times)
    }

    pub fn measure(&self, step: Move) -> Outcome<Times> {
        self.measure_for(self, step)
    }

    /// A move of `len` bytes between host memory and one of the two device buffers.
    pub fn crossing(
        &self,
        mover: Mover,
        direction: Direction,
        host: Span,
        buffer: usize,
        len: usize,
    ) -> Outcome<Move> {
        let (host, device) = (host.first(len)?, self.device(buffer).first(len)?);
        let mover = if let Mover::Engine(_) = mover { Mover::Engine(direction) } else { mover };
        Ok(if direction == Direction::Upload {
            Move { mover, to: device, from: host }
        } else {
            Move { mover, to: host, from: device }
        })
    }

    /// Runs `work` while this GPU repeats a move.
    pub fn beside<T>(&self, load: Move, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        beside_all(slice::from_ref(&(self, load)), work)
    }
}

/// Runs `work` while each GPU repeats its move, on a thread of its own.
pub fn beside_all<T>(loads: &[(&Rig<'_>, Move)], work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let (started, is_over) = (Barrier::new(loads.len() + 1), AtomicBool::new(false));
    let repeat = |&(rig, load): &(&Rig<'_>, Move)| {
        let (current, stream) = (rig.context.enter(), rig.streams[1].handle());
        let round = || {
            rig.enqueue(load, stream)?;
            Ok(stream.synchronize()?)
        };
        let mut outcome: Outcome =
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
pub fn pin(mut len: usize, flags: u32, log: &Log<'_>) -> Outcome<HostMemory> {
    loop {
        match HostMemory::pinned(len, flags) {
            Err(error) if error.code() == Some(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
                log.note_refused_pin(len);
                len = len.next_power_of_two() / 2;
                if len < LEAST_BUFFER {
                    return Err(error.into());
                }
            }
            result => return Ok(result?),
        }
    }
}
