//! Saves tensors as safetensors, for the Python module.
//!
//! The files' data is cut into chunks. A [`Snapshot`] copies each chunk to a pinned buffer, or to
//! spare GPU memory, and a [`Writer`] writes finished chunks meanwhile and hands their buffers back.
//! With a buffer for every chunk the snapshot never waits for the disk, and with fewer it streams.

mod buffers;
mod destination;
mod direct_file;
mod draft;
mod folder_lock;
mod gpu;
mod snapshot;
mod writer;

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64},
        mpsc,
    },
    thread::JoinHandle,
};

use busway_cuda::DevicePtr;
use busway_host::MIB;
use busway_tensors::{Layout, shards::Image};

pub use buffers::empty_cache;
pub use destination::{Destination, replace_file};
pub use draft::remove_abandoned_drafts;
pub use folder_lock::FolderLock;
pub use gpu::Gpu;
pub use snapshot::{Bytes, Snapshot, Tensors};
pub use writer::{Writer, Writing};

use crate::Result;

/// Long enough that neither a DMA, a write nor pinning has a fixed cost that counts.
const CHUNK: usize = 32 * MIB;

/// One tensor of a state. The files hold it row by row, whatever its strides.
pub struct Tensor {
    pub layout: Layout,
    /// Its place in the list of GPUs, or `None` if it is on the host.
    pub gpu: Option<usize>,
}

/// What both halves of a save know.
struct Plan {
    tensors: Vec<Tensor>,
    gpus: Vec<Gpu>,
    image: Image,
    buffers: buffers::Buffers,
    /// Set once the whole snapshot has been taken, without which nothing is committed.
    is_complete: AtomicBool,
    progress: Arc<Progress>,
    /// The thread that faults new buffers in.
    allocator: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
struct Progress {
    /// Set when the writer has failed or was cancelled.
    is_stopped: AtomicBool,
    written: AtomicU64,
}

/// A chunk's number, and where its bytes are.
enum Chunk {
    /// The buffer is full once the events are complete.
    Host(usize, buffers::Buffer, Vec<gpu::Marker>),
    /// With the GPU's place in the list.
    Device(usize, usize, DevicePtr),
}

impl Plan {
    fn chunk_count(&self) -> usize {
        self.image.size().div_ceil(CHUNK)
    }

    fn chunk_len(&self, number: usize) -> usize {
        CHUNK.min(self.image.size() - number * CHUNK)
    }
}

/// Begins a save, and fails at once if the destination cannot be written.
pub fn begin(
    destination: Destination,
    tensors: Vec<Tensor>,
    gpus: Vec<Gpu>,
    max_shard_size: usize,
) -> Result<(Snapshot, Writer)> {
    let draft = destination.new_draft()?;
    let sizes: Vec<_> = tensors.iter().map(|tensor| (tensor.layout.size(), tensor.gpu)).collect();
    let plan = Arc::new(Plan {
        image: Image::new(&sizes, max_shard_size),
        tensors,
        gpus,
        buffers: buffers::Buffers::from_cache(),
        is_complete: AtomicBool::new(false),
        progress: Arc::default(),
        allocator: Mutex::default(),
    });
    let (sender, receiver) = mpsc::channel();
    Ok((Snapshot::new(plan.clone(), sender), Writer::new(plan, receiver, destination, draft)))
}
