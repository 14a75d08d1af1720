//! The part of a save that runs in the background: writing chunks, and committing the files.

use std::{
    collections::BTreeMap,
    io, slice,
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::Ordering::SeqCst,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use busway_host::{BlockedSignals, Cpus};
use busway_tensors::{
    Layout,
    safetensors::{SHARDS_KEY, STRUCTURE_KEY, encode_header},
    shards::{self, BLOCK, Shard},
};

use super::{
    CHUNK, Chunk, Destination, Plan, Progress, buffers::Buffer, direct_file::DirectFile,
    draft::Draft, gpu::Marker,
};
use crate::{Error, Result};

/// Writes in flight. The threads only wait, so their number does not depend on the cores.
const THREADS: usize = 8;

/// Dropping it unstarted stops the snapshot.
pub struct Writer {
    plan: Arc<Plan>,
    chunks: Mutex<Receiver<Chunk>>,
    destination: Destination,
    draft: Draft,
}

/// A save that is being written.
pub struct Writing {
    progress: Arc<Progress>,
    result: Mutex<Receiver<Result<()>>>,
}

impl Writer {
    pub(super) fn new(
        plan: Arc<Plan>,
        chunks: Receiver<Chunk>,
        destination: Destination,
        draft: Draft,
    ) -> Self {
        Self { plan, chunks: Mutex::new(chunks), destination, draft }
    }

    /// The bytes of all files, without their headers.
    pub fn size(&self) -> usize {
        self.plan.image.size()
    }

    /// Starts the writer's threads. There must be a distinct name for each tensor.
    pub fn start(self, names: Vec<String>, metadata: BTreeMap<String, String>) -> Result<Writing> {
        assert_eq!(names.len(), self.plan.tensors.len(), "each tensor needs a name");
        let ((sender, result), progress) = (mpsc::channel(), self.plan.progress.clone());
        let failed = self.destination.failed();
        let run = move || {
            // OpenMP may have confined the caller to one core.
            Cpus::at_start().confine_this_thread();
            let result = self.write(&names, metadata);
            // The buffers must be back in the cache before the next save can begin.
            drop(self);
            let _ = sender.send(result);
        };
        let _blocked = BlockedSignals::on_this_thread();
        thread::Builder::new().name("busway-save".into()).spawn(run).map_err(failed)?;
        Ok(Writing { progress, result: Mutex::new(result) })
    }

    fn members<'a>(
        &'a self,
        shard: &Shard,
        names: &'a [String],
    ) -> impl Iterator<Item = (&'a str, &'a Layout)> + Clone + use<'a> {
        let tensors = self.plan.image.tensors[shard.tensors.clone()].iter();
        tensors.map(|&(number, _)| (&*names[number], &self.plan.tensors[number].layout))
    }

    fn write(&self, names: &[String], mut metadata: BTreeMap<String, String>) -> Result<()> {
        let (plan, failed) = (&*self.plan, self.destination.failed());
        let shards = &plan.image.shards;
        let structure = metadata.get(STRUCTURE_KEY).cloned();
        if shards.len() > 1 {
            // A shard by itself holds only part of the state, so only the index has the structure.
            metadata.remove(STRUCTURE_KEY);
            metadata.insert(SHARDS_KEY.into(), shards.len().to_string());
        }
        self.draft.remove_abandoned_neighbours();
        let create = |(number, shard): (usize, &Shard)| {
            let header = encode_header(self.members(shard, names), metadata.clone(), BLOCK)?;
            DirectFile::create(&self.draft.shard(number), &header, shard.bytes.len())
                .map_err(&failed)
        };
        let files = shards.iter().enumerate().map(create).collect::<Result<Vec<_>>>()?;
        self.write_chunks(&files)?;
        files.into_iter().try_for_each(DirectFile::finish).map_err(&failed)?;
        if !plan.is_complete.load(SeqCst) || plan.progress.is_stopped.load(SeqCst) {
            return Err(Error::Interrupted);
        }
        self.destination.commit(&self.draft, shards.len(), &|files| {
            let tensors = shards.iter().zip(files).flat_map(|(shard, file)| {
                self.members(shard, names).map(move |(name, layout)| (name, layout, &**file))
            });
            shards::encode_index(tensors, structure.as_deref()).map_err(io::Error::other)
        })
    }

    fn next_chunk(&self) -> Option<Chunk> {
        self.chunks.lock().unwrap_or_else(PoisonError::into_inner).recv().ok()
    }

    /// Returns when the snapshot has ended, and each of its chunks has been dealt with.
    fn write_chunks(&self, files: &[DirectFile]) -> Result<()> {
        let failure = OnceLock::new();
        let work = || {
            while let Some(chunk) = self.next_chunk() {
                if let Err(error) = self.write_chunk(chunk, files) {
                    let _ = failure.set(error);
                    self.plan.progress.is_stopped.store(true, SeqCst);
                }
            }
        };
        thread::scope(|scope| {
            for _ in 1..THREADS.min(self.plan.chunk_count()) {
                // A thread that cannot start leaves its share to the others.
                let _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn write_chunk(&self, chunk: Chunk, files: &[DirectFile]) -> Result<()> {
        let plan = &*self.plan;
        let is_stopped = || plan.progress.is_stopped.load(SeqCst);
        let (number, buffer, arrived) = match chunk {
            Chunk::Host(number, buffer, markers) => {
                (number, buffer, markers.iter().try_for_each(Marker::wait))
            }
            Chunk::Device(number, gpu, device) => {
                let mut tries = std::iter::from_fn(|| (!is_stopped()).then(|| plan.buffers.take()));
                let Some(buffer) = tries.find_map(|buffer| buffer) else { return Ok(()) };
                let (gpu, len) = (&plan.gpus[gpu], plan.chunk_len(number));
                let buffer = buffer.pinned(gpu);
                // SAFETY: both sides are this save's.
                let arrived = unsafe { gpu.download(device, buffer.start(), len) };
                (number, buffer, arrived)
            }
        };
        let written = match arrived {
            Ok(()) if is_stopped() => Ok(()),
            Ok(()) => self.write_buffer(number, &buffer, files),
            Err(error) => Err(error.into()),
        };
        plan.buffers.give_back(buffer);
        written
    }

    fn write_buffer(&self, number: usize, buffer: &Buffer, files: &[DirectFile]) -> Result<()> {
        // SAFETY: the buffer is ours, and its copies are complete.
        let bytes = unsafe { slice::from_raw_parts(buffer.start(), CHUNK) };
        let (start, end) = (number * CHUNK, (number + 1) * CHUNK);
        for (shard, file) in self.plan.image.shards.iter().zip(files) {
            // A shard's last block is written whole, and the file is cut afterwards.
            let from = shard.bytes.start.max(start);
            let to = shard.bytes.end.next_multiple_of(BLOCK).min(end);
            if from < to {
                file.write(&bytes[from - start..to - start], from - shard.bytes.start)
                    .map_err(self.destination.failed())?;
            }
        }
        self.plan.progress.written.fetch_add(self.plan.chunk_len(number) as u64, SeqCst);
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.plan.progress.is_stopped.store(true, SeqCst);
        let chunks = self.chunks.get_mut().unwrap_or_else(PoisonError::into_inner);
        for chunk in chunks.try_iter() {
            if let Chunk::Host(_, buffer, _) = chunk {
                self.plan.buffers.give_back(buffer);
            }
        }
        if let Some(allocator) = self.plan.allocator.lock().ok().and_then(|mut it| it.take()) {
            let _ = allocator.join();
        }
    }
}

impl Writing {
    pub fn written(&self) -> u64 {
        self.progress.written.load(SeqCst)
    }

    /// Leaves the old checkpoint, unless the new one is being committed already.
    pub fn cancel(&self) {
        self.progress.is_stopped.store(true, SeqCst);
    }

    /// Returns the result once, when the checkpoint is on disk or has failed, and `None` before that.
    pub fn wait(&self, limit: Duration) -> Option<Result<()>> {
        match self.result.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(limit) {
            Ok(result) => Some(result),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(Error::Interrupted)),
        }
    }
}
