//! The copies that a save makes on one GPU.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use busway_cuda::{
    Context, ContextGuard, DevicePtr, Event, PrimaryContext, RelaxedCapture, Result, Stream, call,
    segments::{self, Segment},
};
use busway_host::{KIB, MIB};

use crate::{Engine, plan};

/// A shorter DMA would leave the link or the GPU's memory idle for a tenth of the time, or more.
const MIN_DMA: u32 = 2 * MIB as u32;

/// The kernel copies this much with each block, so that a chunk keeps every multiprocessor busy.
const PER_BLOCK: u32 = 256 * KIB as u32;

/// A GPU that holds some of a state, with a stream for the save alone.
pub struct Gpu {
    pub(super) engine: &'static Engine,
    stream: Stream<'static>,
    /// Spare memory for chunks.
    pub(super) vram: Range<DevicePtr>,
    downloading: Mutex<()>,
}

/// Where a chunk is put together.
#[derive(Clone, Copy)]
pub(super) enum Target {
    Host(*mut u8),
    Device(DevicePtr),
}

/// An event after a GPU's copies so far.
pub(super) struct Marker(Context, Event);

/// The program may be capturing a graph, which a save must not invalidate.
fn enter(context: Context) -> Result<(RelaxedCapture, ContextGuard)> {
    let current = context.enter()?;
    Ok((RelaxedCapture::enter()?, current))
}

impl Gpu {
    /// # Safety
    /// `vram` must be this GPU's memory, and unused by anything else until the save has ended.
    pub unsafe fn new(
        context: &'static PrimaryContext,
        engine: &'static Engine,
        vram: Range<DevicePtr>,
    ) -> Result<Self> {
        Ok(Self { engine, stream: Stream::new(context)?, vram, downloading: Mutex::new(()) })
    }

    pub(super) fn context(&self) -> Context {
        self.engine.context
    }

    /// # Safety
    /// Each part must be valid on both sides, and its destination unshared, until the stream has run it.
    pub(super) unsafe fn enqueue(&self, parts: &[Segment], target: Target) -> Result<()> {
        let (_entered, stream) = (enter(self.context())?, self.stream.handle());
        let (mut short, long): (Vec<Segment>, Vec<_>) =
            parts.iter().partition(|part| part.len < MIN_DMA);
        // SAFETY: passed on from the caller.
        unsafe {
            if short.len() >= plan::MIN_SEGMENTS {
                let blocks: Vec<_> = short.iter().flat_map(blocks).collect();
                let launched = match target {
                    Target::Host(start) => segments::enqueue(start, &blocks, false, stream),
                    Target::Device(start) => segments::enqueue_at(start, &blocks, false, stream),
                };
                // Without pinned memory, or a PTX compiler in the driver, each gets a DMA.
                if launched.is_ok() {
                    short.clear();
                }
            }
            short.iter().chain(&long).try_for_each(|&Segment { device, offset, len }| {
                let (len, stream) = (len as usize, stream.as_raw());
                match target {
                    Target::Host(start) => {
                        let to = start.add(offset as usize).cast();
                        call!(cuMemcpyDtoHAsync_v2(to, device, len, stream))
                    }
                    Target::Device(start) => {
                        call!(cuMemcpyAsync(start + u64::from(offset), device, len, stream))
                    }
                }
            })
        }
    }

    /// Copies a chunk from the spare memory, and waits. The program's own downloads, such as that of
    /// its loss, wait behind whatever is queued, so only one chunk ever is.
    ///
    /// # Safety
    /// Both sides must be this save's.
    pub(super) unsafe fn download(&self, device: DevicePtr, to: *mut u8, len: usize) -> Result<()> {
        let _turn = self.downloading.lock().unwrap_or_else(PoisonError::into_inner);
        let part = Segment { device, offset: 0, len: len as u32 };
        // SAFETY: passed on from the caller, and this waits for the copy.
        unsafe { self.enqueue(&[part], Target::Host(to)) }?;
        self.marker().and_then(|it| it.wait()).inspect_err(|_| _ = self.synchronize())
    }

    pub(super) fn marker(&self) -> Result<Marker> {
        let _entered = enter(self.context())?;
        // SAFETY: the context lasts as long as the process.
        let event = unsafe { Event::new(true) }?;
        event.record(self.stream.handle()).map(|()| Marker(self.context(), event))
    }

    /// After an error it waits for the whole GPU, since the copies' memory may be freed next.
    pub(super) fn synchronize(&self) -> Result<()> {
        let waited = enter(self.context()).and_then(|_entered| self.stream.handle().synchronize());
        waited.inspect_err(|_| _ = self.context().synchronize())
    }
}

fn blocks(&Segment { device, offset, len }: &Segment) -> impl Iterator<Item = Segment> + use<> {
    (0..len).step_by(PER_BLOCK as usize).map(move |done| Segment {
        device: device + u64::from(done),
        offset: offset + done,
        len: PER_BLOCK.min(len - done),
    })
}

impl Marker {
    /// It sleeps, so that the writer's threads take no core from the program.
    pub fn wait(&self) -> Result<()> {
        let _entered = enter(self.0)?;
        self.1.synchronize()
    }
}
