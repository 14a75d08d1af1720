//! The kernel that decompresses a chunk of a packed array, from `kernels/unpack.cu`.

use crate::{DevicePtr, Result, StreamRef, launch::LibraryKernel};

static KERNEL: LibraryKernel =
    LibraryKernel::new(concat!(include_str!("../kernels/unpack.ptx"), "\0"), c"unpack");

/// The number of bytes that are compressed together. A decompressed block fits in every GPU's
/// shared memory.
pub const BLOCK: usize = 32 << 10;
/// The number of bytes of a byte plane that one thread decodes.
pub const STREAM: usize = 128;
/// The maximum length of a Huffman code, in bits.
pub const LONGEST_CODE: usize = 10;
/// The number of bytes that must follow a chunk's last block, since the kernel reads ahead.
pub const PADDING: usize = 32;

#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Chunk {
    pub packed: DevicePtr,
    pub to: DevicePtr,
    /// The decompressed length in bytes. `width` is the size of an element in bytes.
    pub len: u32,
    pub width: u32,
    pub rotation: u32,
}

/// # Safety
/// The chunk must be well formed and not empty. Until the stream has run the kernel, both of its
/// ranges must stay valid, and nothing else may use the destination.
pub unsafe fn enqueue(chunk: Chunk, stream: StreamRef<'_>) -> Result<()> {
    let grid = [chunk.len.div_ceil(BLOCK as u32), (BLOCK / STREAM) as u32];
    // SAFETY: the caller upholds this function's safety contract.
    unsafe { KERNEL.launch(grid, &chunk, stream) }
}
