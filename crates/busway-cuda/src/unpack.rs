//! The kernel that decompresses chunks of a packed array, from `kernels/unpack.cu`.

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

/// The number of bytes in a chunk once it is decompressed, unless it is an array's last.
pub const CHUNK: usize = 512 * BLOCK;
/// The most chunks that one launch decompresses.
pub const RUN_CHUNKS: usize = 16;

/// Consecutive chunks of one array.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Run {
    pub packed: DevicePtr,
    pub to: DevicePtr,
    /// The decompressed length in bytes. `width` is the size of an element in bytes.
    pub len: u32,
    pub width: u32,
    pub rotation: u32,
    /// The blocks before this one are left out.
    pub first_block: u32,
    /// A bit for each chunk that is not compressed.
    pub raw_chunks: u32,
    /// Where each chunk starts, in words from `packed`.
    pub offsets: [u32; RUN_CHUNKS],
    /// The length of all of them in words, which bounds the prefetching.
    pub packed_words: u32,
}

/// Decompresses this many blocks.
///
/// # Safety
/// The run must be well formed and have those blocks. Until the stream has run the kernel, both of
/// its ranges must stay valid, and nothing else may use the destination.
pub unsafe fn enqueue(run: &Run, blocks: u32, stream: StreamRef<'_>) -> Result<()> {
    // SAFETY: the caller upholds this function's safety contract.
    unsafe { KERNEL.launch([blocks, (BLOCK / STREAM) as u32], run, stream) }
}
