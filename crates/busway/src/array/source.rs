//! The source of an upload: host memory or part of a file.

use std::{fs::File, io, marker::PhantomData, mem::MaybeUninit, os::fd::AsRawFd, path::Path};

use bytemuck::NoUninit;

use busway_host::{
    KIB,
    stores::{self, Stores},
};
use busway_tensors::{Dtype, Layout};

use super::{
    convert::{self, Convert},
    gather::Gather,
};
use crate::{Error, Result, plan};

/// Gathering, reading and converting go through blocks that stay in a core's own cache.
const BLOCK: usize = 128 * KIB;

#[repr(align(64))]
struct Block(#[expect(dead_code, reason = "it is used through pointers")] [u8; BLOCK]);

#[derive(Debug)]
enum Origin<'a> {
    Flat(*const u8),
    Strided(*const u8, Gather),
    File(InFile<'a>),
}

/// The file is read and not mapped, so that one which shrinks gives an error and no SIGBUS.
#[derive(Debug)]
struct InFile<'a> {
    file: &'a File,
    path: &'a Path,
    start: u64,
    /// The bytes of all the batches that are read in a row with this one, where that is known.
    load_len: usize,
}

/// Bytes to upload: a slice, an array that is gathered and narrowed on the way, or part of a file.
#[derive(Debug)]
pub struct Source<'a> {
    origin: Origin<'a>,
    from: Dtype,
    to: Dtype,
    convert: Option<Convert>,
    size: usize,
    borrowed: PhantomData<&'a [u8]>,
}

// SAFETY: a source only reads, and borrows what it reads.
unsafe impl Send for Source<'_> {}
// SAFETY: as above.
unsafe impl Sync for Source<'_> {}

impl<'a> Source<'a> {
    pub fn slice<T: NoUninit>(data: &'a [T]) -> Self {
        let (origin, size) = (Origin::Flat(data.as_ptr().cast()), size_of_val(data));
        Self { origin, from: Dtype::U8, to: Dtype::U8, convert: None, size, borrowed: PhantomData }
    }

    /// The array in `data` with the layout `from`, and with its first element at `data[first]`. It
    /// arrives with the layout `to`, which is a [packed](Layout::packed) layout of the same shape, and may
    /// have a narrower type.
    pub fn array<T: NoUninit>(
        data: &'a [T],
        first: usize,
        from: &Layout,
        to: &Layout,
    ) -> Result<Self> {
        let (first, extent) = (first as i128 * size_of::<T>() as i128, from.extent());
        let (start, end) = (first + extent.start as i128, first + extent.end as i128);
        if start < 0 || end > size_of_val(data) as i128 {
            let size = size_of_val(data);
            return Err(Error::Layout(format!("the array takes bytes {start} to {end} of {size}")));
        }
        // SAFETY: the whole array is inside the slice.
        unsafe { Self::from_raw(data.as_ptr().cast::<u8>().add(first as usize), from, to) }
    }

    /// As [`array`](Self::array), from the address of the first element.
    ///
    /// # Safety
    /// Every element must be readable and unchanged for `'a`.
    pub unsafe fn from_raw(first: *const u8, from: &Layout, to: &Layout) -> Result<Self> {
        if from.shape() != to.shape() || !to.is_packed() {
            return Err(Error::Layout(format!(
                "an array of shape {:?} needs a destination of that shape with no gaps, not {:?} \
                 with strides {:?}",
                from.shape(),
                to.shape(),
                to.strides()
            )));
        }
        let origin = Gather::new(from, to)
            .map_or(Origin::Flat(first), |gather| Origin::Strided(first, gather));
        Self::new(origin, from.dtype(), to.dtype(), to.size())
    }

    /// The packed array at `offset` in a file. `path` is for messages.
    pub fn file(
        file: &'a File,
        path: &'a Path,
        offset: u64,
        from: &Layout,
        to: Dtype,
    ) -> Result<Self> {
        let size = from.size() / from.dtype().size() * to.size();
        let origin = Origin::File(InFile { file, path, start: offset, load_len: 0 });
        Self::new(origin, from.dtype(), to, size)
    }

    /// Marks a file as part of a load of `len` bytes, which may make it a [long read](plan::LONG_READ).
    pub(crate) fn in_load_of(mut self, len: usize) -> Self {
        if let Origin::File(file) = &mut self.origin {
            file.load_len = len;
        }
        self
    }

    fn new(origin: Origin<'a>, from: Dtype, to: Dtype, size: usize) -> Result<Self> {
        let find = || convert::between(from, to).ok_or(Error::Conversion { from, to });
        let convert = (from != to).then(find).transpose()?;
        Ok(Self { origin, from, to, convert, size, borrowed: PhantomData })
    }

    /// The number of bytes that reach the GPU.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The address of the first element, unless it is in a file.
    pub(crate) fn address(&self) -> Option<*const u8> {
        match self.origin {
            Origin::Flat(start) | Origin::Strided(start, _) => Some(start),
            Origin::File(..) => None,
        }
    }

    /// The address of its bytes, if they need no gathering or conversion.
    pub(crate) fn contiguous(&self) -> Option<*const u8> {
        match self.origin {
            Origin::Flat(start) if self.convert.is_none() => Some(start),
            _ => None,
        }
    }

    pub(crate) fn is_in_long_read(&self, batch_len: usize) -> bool {
        let is_long = |file: &InFile<'_>| batch_len.max(file.load_len) >= plan::LONG_READ;
        matches!(&self.origin, Origin::File(file) if is_long(file)) && self.convert.is_none()
    }

    /// Writes `len` of the bytes that arrive, from `offset` on.
    ///
    /// # Safety
    /// Both must be whole elements within [`size`](Self::size), and `to` must have room.
    pub(crate) unsafe fn read(
        &self,
        offset: usize,
        to: *mut u8,
        len: usize,
        stores: Stores,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match (&self.origin, self.convert) {
                (Origin::Flat(start), None) => stores::copy(to, start.add(offset), len, stores),
                // The kernel's stores stay in this core's cache, so non-temporal stores need an intermediate block.
                (Origin::File(file), None) if stores != Stores::Streaming => {
                    file.read(offset, to, len)?;
                    if stores == Stores::Shared {
                        stores::demote(to, len);
                    }
                }
                _ => self.read_in_blocks(offset, to, len, stores)?,
            }
        }
        Ok(())
    }

    #[inline(never)]
    unsafe fn read_in_blocks(
        &self,
        offset: usize,
        to: *mut u8,
        len: usize,
        stores: Stores,
    ) -> Result<()> {
        let mut blocks = [const { MaybeUninit::<Block>::uninit() }; 2];
        let [fetched, converted] = blocks.each_mut().map(|block| block.as_mut_ptr().cast::<u8>());
        let (wide, narrow) = (self.from.size(), self.to.size());
        let step = BLOCK / wide * narrow;
        for done in (0..len).step_by(step) {
            let (first, count) = ((offset + done) / narrow, step.min(len - done) / narrow);
            // SAFETY: `count` elements of either type fit a block, and the caller guarantees the rest.
            unsafe {
                let mut elements = fetched.cast_const();
                match self.origin {
                    Origin::Flat(start) => elements = start.add(first * wide),
                    Origin::Strided(start, ref gather) => gather.run(start, first, count, fetched),
                    Origin::File(ref file) => file.read(first * wide, fetched, count * wide)?,
                }
                if let Some(convert) = self.convert {
                    if !convert(elements, converted, count) {
                        return Err(Error::Overflow(self.to));
                    }
                    elements = converted;
                }
                stores::copy(to.add(done), elements, count * narrow, stores);
            }
        }
        Ok(())
    }
}

impl InFile<'_> {
    /// `read_exact_at`, into memory that need not be initialised.
    unsafe fn read(&self, offset: usize, to: *mut u8, len: usize) -> Result<()> {
        let mut done = 0;
        while done < len {
            let (file, at) =
                (self.file.as_raw_fd(), self.start.saturating_add((offset + done) as u64));
            // SAFETY: the caller guarantees the destination.
            let source =
                match unsafe { libc::pread(file, to.add(done).cast(), len - done, at as i64) } {
                    read @ 1.. => {
                        done += read as usize;
                        continue;
                    }
                    0 => io::Error::new(io::ErrorKind::UnexpectedEof, "it was cut short"),
                    _ => io::Error::last_os_error(),
                };
            if source.kind() != io::ErrorKind::Interrupted {
                return Err(Error::Io { path: self.path.into(), source });
            }
        }
        Ok(())
    }
}
