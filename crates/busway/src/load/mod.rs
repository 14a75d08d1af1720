//! Reads tensors from files of any format to the GPU or the host, for the Python module.
//!
//! What is in the page cache is read by the engine's workers, straight into its ring. The rest is
//! read past the cache in long blocks, many at a time, which a disk needs to reach its bandwidth.

mod direct;
mod page_cache;

use std::{ptr, sync::Arc};

use busway_cuda::StreamRef;
use busway_host::{MIB, pages, ranks_on_this_machine, stores::Stores};
use busway_tensors::{Dtype, Layout, file_tensor::FileTensor};

use crate::{
    Engine, Error, RawDeviceMemory, Result, Source, Upload,
    host_copies::{self, HostCopy},
    plan,
};

/// Progress is reported after each batch of about this size, or of the second from a disk.
const BATCH: usize = 4 * plan::LONG_READ;
const COLD_BATCH: usize = 256 * MIB;

/// The GPU and stream that a load fills, or `None` for the host.
pub type Target<'a> = Option<(&'a Engine, StreamRef<'a>)>;

/// Takes a count of further bytes that have been read. An error stops the load.
pub type Progress<'a> = &'a mut dyn FnMut(usize) -> Result<()>;

/// One tensor, and the array that it fills.
pub struct Read<'a> {
    pub tensor: &'a FileTensor,
    pub address: u64,
    /// Packed, and of the tensor's shape. Its type may be narrower.
    pub layout: &'a Layout,
}

/// Elements that are adjacent both in a file and at their destination.
#[derive(Clone, Copy)]
struct Run {
    offset: u64,
    count: usize,
    from: Dtype,
    to: Dtype,
    address: u64,
}

impl Run {
    /// Its bytes in the file.
    fn len(&self) -> usize {
        self.count * self.from.size()
    }

    fn layout(&self, dtype: Dtype) -> Result<Layout> {
        Ok(Layout::new(dtype, &[self.count], &[dtype.size() as isize])?)
    }
}

/// Whether [`read_all`] can fill an array of this layout from the tensor.
pub fn can_fill(layout: &Layout, tensor: &FileTensor) -> bool {
    // SAFETY: it is never read.
    unsafe { Source::from_raw(ptr::dangling(), tensor.layout(), layout) }.is_ok()
}

/// Returns once the files have been read. On a GPU, the copies may still be on the stream, but not
/// after an error. `load_len` is the size of the whole load, of which these reads may be a part.
///
/// # Safety
/// Each destination must be valid and unshared until the stream has run the copies.
pub unsafe fn read_all(
    reads: &[Read<'_>],
    load_len: usize,
    target: Target<'_>,
    progress: Progress<'_>,
) -> Result<()> {
    let is_one_run = |read: &&Read<'_>| read.tensor.layout().has_strides_of(read.layout);
    let (mut plain, strided): (Vec<_>, Vec<_>) =
        reads.iter().filter(|read| read.layout.size() > 0).partition(is_one_run);
    plain.sort_by_key(|read| (Arc::as_ptr(read.tensor.file()), read.tensor.offset()));
    let files = plain.chunk_by(|a, b| Arc::ptr_eq(a.tensor.file(), b.tensor.file()));
    // SAFETY: passed on from the caller.
    let result = unsafe {
        (files.into_iter().try_for_each(|reads| read_file(reads, load_len, target, progress)))
            .and_then(|()| strided.iter().try_for_each(|read| gather(read, target, progress)))
    };
    if let (Err(_), Some((engine, stream))) = (&result, target) {
        let _ = engine.enter(stream).and_then(|_entered| stream.synchronize());
    }
    result
}

/// The reads are of one file, and in its order.
unsafe fn read_file(
    reads: &[&Read<'_>],
    load_len: usize,
    target: Target<'_>,
    progress: Progress<'_>,
) -> Result<()> {
    let run = |read: &&Read<'_>| {
        let (from, to) = (read.tensor.layout().dtype(), read.layout.dtype());
        let count = read.layout.size() / to.size();
        if target.is_none() && read.layout.size() >= 4 * MIB {
            // SAFETY: the caller guarantees the destination.
            unsafe { prefer_huge(read.address as usize, read.layout.size()) };
        }
        Run { offset: read.tensor.offset(), count, from, to, address: read.address }
    };
    let (file, runs) = (reads[0].tensor.file(), reads.iter().map(run).collect::<Vec<_>>());
    let is_cold = page_cache::is_cold(&file.file, &runs);
    // Through the cache, the ranks of a job read a file from the disk only once.
    if is_cold
        && ranks_on_this_machine() == 1
        && let Some(reader) = direct::Reader::open(file)
    {
        // SAFETY: passed on from the caller.
        return unsafe { reader.read(&runs, target, progress) };
    }
    let (mut batch, mut len) = (Vec::new(), 0);
    for (index, run) in runs.iter().enumerate() {
        let source =
            Source::file(&file.file, &file.path, run.offset, &run.layout(run.from)?, run.to);
        batch.push((source?.in_load_of(load_len), run.address));
        len += run.len();
        if len >= if is_cold { COLD_BATCH } else { BATCH } || index + 1 == runs.len() {
            // SAFETY: passed on from the caller.
            unsafe { deliver(std::mem::take(&mut batch), target) }?;
            progress(std::mem::take(&mut len))?;
        }
    }
    Ok(())
}

/// A new array is filled several times as fast on huge pages.
unsafe fn prefer_huge(start: usize, len: usize) {
    if pages::is_fresh(start..start + len) {
        // SAFETY: passed on from the caller.
        unsafe { pages::prefer_huge(start..start + len) };
    }
}

/// Reads a tensor with gaps, or in another order than its destination's, through host memory.
unsafe fn gather(read: &Read<'_>, target: Target<'_>, progress: Progress<'_>) -> Result<()> {
    let (tensor, len) = (read.tensor, read.tensor.layout().extent().len());
    let mut bytes = Vec::<u8>::new();
    bytes.try_reserve_exact(len).map_err(|_| Error::HostMemory(len))?;
    let layout = Layout::row_major(Dtype::U8, &[len])?;
    let extent = FileTensor::new(tensor.file().clone(), tensor.offset(), u64::MAX, layout.clone())?;
    let whole = Read { tensor: &extent, address: bytes.as_mut_ptr() as u64, layout: &layout };
    // SAFETY: the buffer has room for the extent, and holds it before it is read. The caller guarantees the rest.
    unsafe {
        read_file(&[&whole], len, None, &mut |_| progress(0))?;
        let source = Source::from_raw(bytes.as_ptr(), tensor.layout(), read.layout)?;
        deliver(vec![(source, read.address)], target)?;
    }
    progress(tensor.layout().size())
}

/// Copies each source to its address, and returns once the sources have been read.
unsafe fn deliver<'a>(parts: Vec<(Source<'a>, u64)>, target: Target<'_>) -> Result<()> {
    // SAFETY: passed on from the caller.
    unsafe {
        let Some((engine, stream)) = target else {
            let copy = |(source, to): (Source<'a>, u64)| HostCopy {
                len: source.size(),
                source,
                offset: 0,
                to: to as usize,
            };
            let copies: Vec<_> = parts.into_iter().map(copy).collect();
            return host_copies::copy_all(&copies, Stores::Cached, host_copies::pool(None));
        };
        let mut places: Vec<_> =
            parts.iter().map(|(source, to)| RawDeviceMemory::new(*to, source.size())).collect();
        let batch = places.iter_mut().zip(parts).map(|(place, part)| Upload::new(place, part.0));
        engine.enqueue_uploads(&batch.collect::<Result<Vec<_>>>()?, stream)
    }
}
