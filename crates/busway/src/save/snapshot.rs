//! The part of a save that the program waits for: copying its tensors into chunks.

use std::{
    sync::{
        Arc, PoisonError,
        atomic::Ordering::SeqCst,
        mpsc::{SendError, Sender},
    },
    thread,
};

use busway_cuda::{DevicePtr, segments::Segment};
use busway_host::{BlockedSignals, stores::Stores};

use super::{
    CHUNK, Chunk, Gpu, Plan,
    buffers::{Buffer, STREAMING},
};
use crate::{
    Error, Result, Source,
    host_copies::{self, HostCopy},
    segment_copies::Staging,
    shared::Pool,
};

/// With this many chunks queued, the link stays busy while the caller is told of progress.
const CHUNKS_PER_REPORT: usize = 16;

/// A tensor's elements, row by row.
pub enum Bytes {
    Host(Source<'static>),
    Device(DevicePtr),
}

/// The caller's side of a snapshot.
///
/// # Safety
/// The bytes must be of the planned size and in the planned place, with no queued work still to
/// write them. Those of `direct` must stay valid throughout, and those of `temporary` until its next call.
pub unsafe trait Tensors {
    /// Returns `None` for a tensor that must first be copied into such a form.
    fn direct(&mut self, number: usize) -> Result<Option<Bytes>>;

    fn temporary(&mut self, number: usize) -> Result<Bytes>;

    /// Called now and then in a long snapshot, and whenever it waits for the writer.
    fn report_progress(&mut self) -> Result<()>;
}

pub struct Snapshot {
    plan: Arc<Plan>,
    writer: Sender<Chunk>,
}

impl Snapshot {
    pub(super) fn new(plan: Arc<Plan>, writer: Sender<Chunk>) -> Self {
        Self { plan, writer }
    }

    /// Returns once the tensors may change, even after an error. With `holds_all` it takes the
    /// memory to finish ahead of the writer, if that fits. A writer's failure is left to it to report.
    pub fn take(self, tensors: &mut dyn Tensors, holds_all: bool) -> Result<()> {
        let plan = &*self.plan;
        let places = vram_places(plan);
        let on_host = places.iter().filter(|place| place.is_none()).count();
        let wanted = STREAMING.min(places.len()).max(if holds_all { on_host } else { 0 });
        let engine = plan.gpus.first().map(|gpu| gpu.engine);
        let mappings = plan.buffers.reserve(wanted, engine.and_then(|it| it.node.as_ref()))?;
        let pool = host_copies::pool(engine);
        if !mappings.is_empty() {
            let (shared, _blocked) = (self.plan.clone(), BlockedSignals::on_this_thread());
            let builder = thread::Builder::new().name("busway-save".into());
            let started = builder.spawn(move || shared.buffers.add(mappings, pool));
            let allocator = started.map_err(|_| Error::HostMemory(wanted * CHUNK))?;
            *plan.allocator.lock().unwrap_or_else(PoisonError::into_inner) = Some(allocator);
        }

        let mut filler = Filler {
            snapshot: &self,
            places: &places,
            pool,
            open: None,
            from_gpus: vec![Vec::new(); plan.gpus.len()],
            from_host: Vec::new(),
            taken: 0,
        };
        let filled = filler.fill(tensors);
        // Every GPU is waited for, whatever has failed, since the tensors may be freed next.
        let waits: Vec<_> = plan.gpus.iter().map(Gpu::synchronize).collect();
        if let Some((_, Some(buffer))) = filler.open.take() {
            plan.buffers.give_back(buffer);
        }
        match filled {
            Err(Error::Interrupted) if plan.progress.is_stopped.load(SeqCst) => return Ok(()),
            filled => filled?,
        }
        waits.into_iter().collect::<busway_cuda::Result<()>>()?;
        for (number, place) in places.into_iter().enumerate() {
            if let Some((gpu, address)) = place {
                self.send(Chunk::Device(number, gpu, address));
            }
        }
        plan.is_complete.store(true, SeqCst);
        // Whoever drops the plan last returns its buffers to the cache, and that should be the writer.
        drop(self.plan);
        Ok(())
    }

    fn send(&self, chunk: Chunk) {
        if let Err(SendError(Chunk::Host(_, buffer, _))) = self.writer.send(chunk) {
            self.plan.buffers.give_back(buffer);
        }
    }
}

/// For each chunk that comes from one GPU alone, and while that has spare memory, its place there.
fn vram_places(plan: &Plan) -> Vec<Option<(usize, DevicePtr)>> {
    let mut origins = vec![None; plan.chunk_count()];
    for &(number, offset) in &plan.image.tensors {
        let (gpu, size) = (plan.tensors[number].gpu, plan.tensors[number].layout.size());
        let chunks = if size == 0 { 0..0 } else { offset / CHUNK..(offset + size).div_ceil(CHUNK) };
        for origin in &mut origins[chunks] {
            *origin = Some(gpu.filter(|_| origin.is_none_or(|others| others == gpu)));
        }
    }
    let mut spare: Vec<_> = plan.gpus.iter().map(|gpu| gpu.vram.clone()).collect();
    let place = |(number, origin): (usize, Option<Option<usize>>)| {
        let gpu = origin.flatten()?;
        let (start, end) = (spare[gpu].start, spare[gpu].start + plan.chunk_len(number) as u64);
        (end <= spare[gpu].end).then(|| spare[gpu].start = end)?;
        Some((gpu, start))
    };
    origins.into_iter().enumerate().map(place).collect()
}

/// Fills one chunk after another.
struct Filler<'a> {
    snapshot: &'a Snapshot,
    places: &'a [Option<(usize, DevicePtr)>],
    pool: Pool,
    /// The chunk that is being filled, with its buffer unless it stays on a GPU.
    open: Option<(usize, Option<Buffer>)>,
    /// Its copies that have not been started.
    from_gpus: Vec<Vec<Segment>>,
    from_host: Vec<HostCopy<Arc<Source<'static>>>>,
    /// How many buffers have been taken.
    taken: usize,
}

impl Filler<'_> {
    fn fill(&mut self, tensors: &mut dyn Tensors) -> Result<()> {
        let (plan, mut has_temporary) = (&*self.snapshot.plan, false);
        for &(number, start) in &plan.image.tensors {
            let (gpu, size) = (plan.tensors[number].gpu, plan.tensors[number].layout.size());
            if size == 0 {
                continue;
            }
            let bytes = match tensors.direct(number)? {
                Some(bytes) => bytes,
                None => {
                    if std::mem::replace(&mut has_temporary, true) {
                        self.start_copies()?;
                        plan.gpus.iter().try_for_each(Gpu::synchronize)?;
                    }
                    tensors.temporary(number)?
                }
            };
            let (source, address) = match bytes {
                Bytes::Host(source) => (Some(Arc::new(source)), 0),
                Bytes::Device(address) => (None, address),
            };
            let mut done = 0;
            while done < size {
                let (chunk, offset) = ((start + done) / CHUNK, (start + done) % CHUNK);
                let len = (CHUNK - offset).min(size - done);
                match (self.open(chunk, tensors)?, &source, gpu) {
                    (Staging::Host(buffer), Some(source), _) => {
                        let (source, to) = (source.clone(), buffer as usize + offset);
                        self.from_host.push(HostCopy { source, offset: done, len, to });
                    }
                    (_, None, Some(gpu)) => {
                        let (offset, len) = (offset as u32, len as u32);
                        self.from_gpus[gpu].push(Segment {
                            device: address + done as u64,
                            offset,
                            len,
                        });
                    }
                    _ => return Err(Error::WrongDevice),
                }
                done += len;
            }
        }
        self.close()
    }

    fn staging(&self) -> Option<Staging> {
        match self.open.as_ref()? {
            (_, Some(buffer)) => Some(Staging::Host(buffer.start())),
            (number, None) => self.places[*number].map(|place| Staging::Device(place.1)),
        }
    }

    fn open(&mut self, number: usize, tensors: &mut dyn Tensors) -> Result<Staging> {
        if self.open.as_ref().is_none_or(|open| open.0 != number) {
            self.close()?;
            let buffer = self.places[number].is_none().then(|| self.take_buffer(tensors));
            self.open = Some((number, buffer.transpose()?));
        }
        Ok(self.staging().expect("an open chunk has a buffer or a place"))
    }

    fn take_buffer(&mut self, tensors: &mut dyn Tensors) -> Result<Buffer> {
        let plan = &*self.snapshot.plan;
        self.taken += 1;
        if self.taken.is_multiple_of(CHUNKS_PER_REPORT) {
            tensors.report_progress()?;
        }
        while !plan.progress.is_stopped.load(SeqCst) {
            match (plan.buffers.take(), plan.gpus.first()) {
                (Some(buffer), Some(gpu)) => return Ok(buffer.pinned(gpu)),
                (Some(buffer), None) => return Ok(buffer),
                (None, _) => tensors.report_progress()?,
            }
        }
        Err(Error::Interrupted)
    }

    fn start_copies(&mut self) -> Result<()> {
        let Some(staging) = self.staging() else { return Ok(()) };
        // SAFETY: the caller guarantees the sources, and each copy has its own part of the open chunk.
        unsafe {
            for (gpu, parts) in self.snapshot.plan.gpus.iter().zip(&mut self.from_gpus) {
                if !parts.is_empty() {
                    gpu.enqueue(parts, staging)?;
                    parts.clear();
                }
            }
            host_copies::copy_all(&self.from_host, Stores::Streaming, self.pool)?;
        }
        self.from_host.clear();
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        self.start_copies()?;
        if let Some((_, Some(_))) = self.open {
            let gpus = self.snapshot.plan.gpus.iter();
            let markers = gpus.map(Gpu::marker).collect::<busway_cuda::Result<_>>()?;
            if let Some((number, Some(buffer))) = self.open.take() {
                self.snapshot.send(Chunk::Host(number, buffer, markers));
            }
        }
        self.open = None;
        Ok(())
    }
}
