//! Safetensors files as the sources of uploads.

use std::path::Path;

use busway_tensors::{Dtype, Layout, checkpoint};

use crate::{Result, Source};

/// A model's weights in one safetensors file or several.
///
/// ```no_run
/// # use busway::{cuda::*, Checkpoint, Engine, Upload};
/// # let context = PrimaryContext::retain(Device::get(0)?)?;
/// # let engine = Engine::new(*context)?;
/// let checkpoint = Checkpoint::open("model/")?;
/// let (mut buffers, mut batch) = (Vec::new(), Vec::new());
/// for tensor in checkpoint.tensors() {
///     buffers.push(DeviceBuffer::new(&context, tensor.layout.size())?);
/// }
/// for (buffer, tensor) in buffers.iter_mut().zip(checkpoint.tensors()) {
///     batch.push(Upload::new(buffer, tensor.source(tensor.layout.dtype())?)?);
/// }
/// engine.upload_all(&batch, StreamRef::LEGACY)?;
/// # Ok::<(), busway::Error>(())
/// ```
#[derive(Debug)]
pub struct Checkpoint(checkpoint::Checkpoint);

/// One tensor of a [`Checkpoint`].
#[derive(Debug, Clone, Copy)]
pub struct StoredTensor<'a> {
    pub name: &'a str,
    pub layout: &'a Layout,
    stored: checkpoint::StoredTensor<'a>,
}

impl<'a> StoredTensor<'a> {
    /// Its elements as `dtype`, which is its own or a narrower one.
    pub fn source(&self, dtype: Dtype) -> Result<Source<'a>> {
        Source::file(self.stored.file, self.stored.path, self.stored.offset, self.layout, dtype)
    }
}

impl Checkpoint {
    /// Takes a safetensors file, an index of shards, or a folder that holds either. It reads only headers.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(checkpoint::Checkpoint::open(path)?))
    }

    /// In the order in which they are stored.
    pub fn tensors(&self) -> impl Iterator<Item = StoredTensor<'_>> + Clone {
        self.0.tensors().map(|stored| StoredTensor {
            name: stored.name,
            layout: stored.layout,
            stored,
        })
    }
}
