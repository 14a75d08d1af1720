//! The copies that a save makes on one GPU.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use busway_cuda::{
    Context, ContextGuard, DevicePtr, Event, PrimaryContext, RelaxedCapture, Result, Stream,
    segments::Segment,
};
use busway_host::MIB;

use crate::{
    Direction, Engine,
    segment_copies::{SegmentCopies, Staging},
};

/// Separate DMAs of under 2 MiB would leave the link or the GPU's memory idle for a tenth of the time, or more.
const MAX_FOR_KERNEL: usize = 2 * MIB - 1;

/// A GPU that holds some of a state, with a stream for the save alone.
pub struct Gpu {
    pub(super) engine: &'static Engine,
    stream: Stream<'static>,
    /// Spare memory for chunks.
    pub(super) vram: Range<DevicePtr>,
    downloading: Mutex<()>,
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
    pub(super) unsafe fn enqueue(&self, parts: &[Segment], staging: Staging) -> Result<()> {
        let (_entered, stream) = (enter(self.context())?, self.stream.handle());
        let copies = SegmentCopies {
            staging,
            direction: Direction::Download,
            stream,
            has_dma_batches: self.engine.has_dma_batches,
            max_for_kernel: MAX_FOR_KERNEL,
        };
        // SAFETY: passed on from the caller.
        unsafe { copies.enqueue(parts.iter().copied()) }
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
        unsafe { self.enqueue(&[part], Staging::Host(to)) }?;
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

impl Marker {
    /// It sleeps, so that the writer's threads take no core from the program.
    pub fn wait(&self) -> Result<()> {
        let _entered = enter(self.0)?;
        self.1.synchronize()
    }
}
