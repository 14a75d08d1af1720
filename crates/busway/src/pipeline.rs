//! Overlaps H2D copies, compute and D2H copies, each on a different batch.

use std::{
    num::NonZeroUsize,
    panic,
    sync::{
        Arc,
        mpsc::{Receiver, Sender, channel},
    },
    thread::{self, ScopedJoinHandle},
};

use busway_cuda::{DeviceBuffer, DevicePtr, Event, PrimaryContext, Stream, StreamRef};
use bytemuck::Pod;

use crate::{Engine, Error, Result, Source, Upload};

/// Two buffers let neighbouring stages overlap, and two more absorb a stage that runs late.
const DEPTH: usize = 4;

/// One batch on the GPU. Both ranges are valid for the work that is put on `stream`, and no other.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Step<'a> {
    /// Counts the batches from zero.
    pub index: usize,
    pub input: DevicePtr,
    /// In elements, as is `output_len`.
    pub input_len: usize,
    /// The buffer to fill, whose contents are unspecified at first.
    pub output: DevicePtr,
    pub output_len: usize,
    pub stream: StreamRef<'a>,
}

/// An input or an output on the GPU.
struct Slot<'c> {
    buffer: DeviceBuffer<'c>,
    /// An event behind the last work that used the buffer.
    used: Option<Arc<Event>>,
}

/// Hides copies behind compute. It holds four inputs and four outputs on the GPU, however many go through.
///
/// ```no_run
/// # use busway::{cuda::*, Pipeline};
/// # fn launch(_: DevicePtr, _: DevicePtr, _: usize, _: StreamRef<'_>) -> busway::Result<()> { Ok(()) }
/// let context = PrimaryContext::retain(Device::get(0)?)?;
/// let stream = Stream::new(&context)?;
/// let (input, mut output) = (vec![1f32; 1 << 32], vec![0f32; 1 << 32]);
///
/// let chunks = input.chunks(16 << 20).zip(output.chunks_mut(16 << 20));
/// Pipeline::new(&context)?.run(chunks, stream.handle(), |step| {
///     launch(step.input, step.output, step.input_len, step.stream)
/// })?;
/// # Ok::<(), busway::Error>(())
/// ```
pub struct Pipeline<'c> {
    context: &'c PrimaryContext,
    /// Each direction has its own engine, so that both have a full-sized ring.
    h2d: (Engine, Stream<'c>),
    d2h: (Engine, Stream<'c>),
    depth: usize,
    /// The input buffers and then the output buffers, which are kept between runs.
    slots: Vec<Slot<'c>>,
}

impl<'c> Pipeline<'c> {
    pub fn new(context: &'c PrimaryContext) -> Result<Self> {
        let direction = || Ok::<_, Error>((Engine::new(**context)?, Stream::new(context)?));
        Ok(Self { context, h2d: direction()?, d2h: direction()?, depth: DEPTH, slots: Vec::new() })
    }

    /// Sets how many inputs, and how many outputs, are on the GPU. The stages overlap from two.
    pub fn with_depth(mut self, depth: NonZeroUsize) -> Self {
        self.depth = depth.get();
        self.slots.truncate(2 * self.depth);
        self
    }

    /// For each pair, uploads the input, calls `compute` to put work on `stream`, and downloads into
    /// the output. Either may be empty, and sizes may vary.
    ///
    /// `compute` runs on this thread, in order, with the context current, and should not wait for
    /// the GPU. After its first error or panic, no further batch is computed. In every case nothing
    /// is in flight on return. `batches` is advanced on another thread, and a call to it that has
    /// begun is waited for.
    pub fn run<T: Pod, U: Pod, I: AsRef<[T]>, O: AsMut<[U]> + Send, E: From<Error>>(
        &mut self,
        batches: impl IntoIterator<Item = (I, O), IntoIter: Send>,
        stream: StreamRef<'_>,
        compute: impl FnMut(Step<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.run_into(batches, stream, compute, |_| Ok::<_, Error>(()))
    }

    /// As [`run`](Self::run), and hands each filled output to `finish`, in order. So a source with
    /// no end, or data larger than the host's memory, needs no more than the batches in flight.
    /// An error from `finish` ends the run too.
    pub fn run_into<
        T: Pod,
        U: Pod,
        I: AsRef<[T]>,
        O: AsMut<[U]> + Send,
        E: From<Error> + From<F>,
        F: Send,
    >(
        &mut self,
        batches: impl IntoIterator<Item = (I, O), IntoIter: Send>,
        stream: StreamRef<'_>,
        mut compute: impl FnMut(Step<'_>) -> Result<(), E>,
        finish: impl FnMut(O) -> Result<(), F> + Send,
    ) -> Result<(), E> {
        let _entered = self.h2d.0.enter(stream).map_err(Error::from)?;
        while self.slots.len() < 2 * self.depth {
            self.slots.push(Slot::new(self.context)?);
        }
        let (context, h2d, d2h, batches) =
            (self.context, &self.h2d, &self.d2h, batches.into_iter());
        let _synced = [SyncOnDrop(stream), SyncOnDrop(h2d.1.handle())];
        let (inputs, outputs) = self.slots.split_at_mut(self.depth);
        thread::scope(|scope| {
            // Each stage ends when a neighbour drops its channel, as a return or a panic does.
            let [(free_input, freed_inputs), (free_output, freed_outputs)] =
                [inputs, outputs].map(pool);
            let ((ready, readied), (launch, launched)) = (channel(), channel());
            let uploader = scope.spawn(move || upload(context, h2d, batches, freed_inputs, ready));
            let downloader = scope.spawn(move || download(d2h, launched, free_output, finish));
            let computed = (move || {
                let steps = readied.into_iter().zip(freed_outputs).enumerate();
                for (index, ((from, input_len, mut output), to)) in steps {
                    let output_len = output.as_mut().len();
                    to.grow(context, size_of_val(output.as_mut()))?;
                    // The host waits, and both slots share one event, because on a busy link each
                    // event in the stream delays its next kernel by 5 µs.
                    from.wait()?;
                    let (input, output_at) = (from.buffer.ptr(), to.buffer.ptr());
                    compute(Step {
                        index,
                        input,
                        input_len,
                        output: output_at,
                        output_len,
                        stream,
                    })?;
                    to.used = Some(record_event(stream)?);
                    from.used.clone_from(&to.used);
                    let _ = free_input.send(from);
                    if launch.send((to, output)).is_err() {
                        break;
                    }
                }
                Ok::<_, E>(())
            })();
            let (uploaded, downloaded) = (join(uploader), join(downloader));
            computed?;
            Ok(uploaded.and(downloaded)??)
        })
    }
}

impl<'c> Slot<'c> {
    fn new(context: &'c PrimaryContext) -> Result<Self> {
        Ok(Self { buffer: DeviceBuffer::new(context, 0)?, used: None })
    }

    fn wait(&self) -> Result<()> {
        Ok(self.used.as_deref().map_or(Ok(()), Event::synchronize)?)
    }

    fn grow(&mut self, context: &'c PrimaryContext, size: usize) -> Result<()> {
        if self.buffer.len() < size {
            // The old buffer is freed first, so that both need not fit at once.
            self.buffer = DeviceBuffer::new(context, 0)?;
            self.buffer = DeviceBuffer::new(context, size)?;
        }
        Ok(())
    }
}

fn record_event(stream: StreamRef<'_>) -> Result<Arc<Event>> {
    // SAFETY: a slot holds it, and keeps the context alive. A sleeping wait leaves its core to the copies.
    let event = unsafe { Event::new(true) }?;
    event.record(stream)?;
    Ok(Arc::new(event))
}

fn pool<T>(items: &mut [T]) -> (Sender<&mut T>, Receiver<&mut T>) {
    let (free, freed) = channel();
    items.iter_mut().for_each(|item| drop(free.send(item)));
    (free, freed)
}

/// Waits for a stream when dropped.
struct SyncOnDrop<'s>(StreamRef<'s>);

impl Drop for SyncOnDrop<'_> {
    fn drop(&mut self) {
        let _ = self.0.synchronize();
    }
}

fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
}

fn upload<'s, 'c, T: Pod, I: AsRef<[T]>, O>(
    context: &'c PrimaryContext,
    (engine, stream): &(Engine, Stream<'_>),
    batches: impl Iterator<Item = (I, O)>,
    freed: Receiver<&'s mut Slot<'c>>,
    ready: Sender<(&'s mut Slot<'c>, usize, O)>,
) -> Result<()> {
    let _entered = engine.enter(stream.handle())?;
    for (slot, (input, output)) in freed.into_iter().zip(batches) {
        let input = input.as_ref();
        slot.wait()?;
        slot.grow(context, size_of_val(input))?;
        let part = Upload::new(&mut slot.buffer, Source::slice(input))?;
        // SAFETY: the buffer changes only after a wait for its event, or for the stream.
        unsafe { engine.enqueue_uploads(&[part], stream.handle()) }?;
        slot.used = Some(record_event(stream.handle())?);
        if ready.send((slot, input.len(), output)).is_err() {
            break;
        }
    }
    Ok(())
}

fn download<'s, 'c, U: Pod, O: AsMut<[U]>, F>(
    (engine, stream): &(Engine, Stream<'_>),
    launched: Receiver<(&'s mut Slot<'c>, O)>,
    free: Sender<&'s mut Slot<'c>>,
    mut finish: impl FnMut(O) -> Result<(), F>,
) -> Result<Result<(), F>> {
    let _entered = engine.enter(stream.handle())?;
    for (slot, mut output) in launched {
        slot.wait()?;
        engine.download(output.as_mut(), &slot.buffer, stream.handle())?;
        let _ = free.send(slot);
        if let Err(error) = finish(output) {
            return Ok(Err(error));
        }
    }
    Ok(Ok(()))
}
