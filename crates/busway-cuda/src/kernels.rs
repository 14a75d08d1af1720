//! The kernels of `kernels/link.cu`, which benchmark and verify the PCIe link. Lengths are in
//! bytes, and must be multiples of four.

use std::{
    ffi::{CStr, c_void},
    ptr,
};

use crate::{
    DevicePtr, PrimaryContext, Result, StreamRef, call,
    launch::launch,
    query,
    sys::{CUdevice_attribute, CUfunction, CUmodule},
};

const PTX: &str = concat!(include_str!("../kernels/link.ptx"), "\0");
const THREADS: u32 = 512;

/// Returns the test pattern's word at an index, for a buffer that was filled with `seed`.
#[inline]
pub fn pattern(word: usize, seed: u32) -> u32 {
    (word as u32).wrapping_mul(0x9E37_79B1) ^ seed
}

/// The loaded kernels. Every launch has the same safety contract: the context must be current, and
/// the ranges must stay accessible to the GPU until the stream has run the kernel.
pub struct Kernels<'c> {
    context: &'c PrimaryContext,
    module: CUmodule,
    functions: [CUfunction; 5],
    /// One block runs on each multiprocessor, which leaves room for a second, concurrent kernel.
    blocks: u32,
}

// SAFETY: the driver lets any thread use a module.
unsafe impl Sync for Kernels<'_> {}

#[allow(clippy::missing_safety_doc, reason = "the type documents the contract")]
impl<'c> Kernels<'c> {
    pub fn load(context: &'c PrimaryContext) -> Result<Self> {
        let _current = context.enter()?;
        let blocks = context
            .device()?
            .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
            as u32;
        // SAFETY: the image and the names are C strings.
        unsafe {
            let module = query!(|out| cuModuleLoadData(out, PTX.as_ptr().cast()))?;
            let mut kernels = Self { context, module, functions: [ptr::null_mut(); 5], blocks };
            let find = |name: &CStr| query!(|out| cuModuleGetFunction(out, module, name.as_ptr()));
            kernels.functions = [
                find(c"fill")?,
                find(c"check")?,
                find(c"copy")?,
                find(c"chase")?,
                find(c"copy_two")?,
            ];
            Ok(kernels)
        }
    }

    pub fn multiprocessors(&self) -> u32 {
        self.blocks
    }

    /// Every argument is passed as 64 bits. A 32-bit parameter reads the low half.
    unsafe fn launch<const N: usize>(
        &self,
        function: usize,
        grid: [u32; 2],
        mut values: [u64; N],
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { launch(self.functions[function], grid, &mut arguments, stream) }
    }

    pub unsafe fn fill(
        &self,
        to: DevicePtr,
        len: usize,
        seed: u32,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { self.launch(0, [self.blocks, THREADS], [to, len as u64 / 4, seed.into()], stream) }
    }

    /// Sets the 64 bits at `differs` to one if the range does not hold the seed's pattern.
    pub unsafe fn check(
        &self,
        from: DevicePtr,
        len: usize,
        seed: u32,
        differs: DevicePtr,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        // SAFETY: the caller upholds this function's safety contract.
        unsafe {
            self.launch(
                1,
                [self.blocks, THREADS],
                [from, len as u64 / 4, seed.into(), differs],
                stream,
            )
        }
    }

    pub unsafe fn copy(
        &self,
        to: DevicePtr,
        from: DevicePtr,
        len: usize,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { self.launch(2, [self.blocks, THREADS], [to, from, len as u64 / 4], stream) }
    }

    /// Runs two copies in lockstep, each `times` times. Each is given as its destination and its
    /// source, and `len` must be a multiple of 16.
    pub unsafe fn copy_two(
        &self,
        copies: [[DevicePtr; 2]; 2],
        len: usize,
        times: usize,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let ([[to0, from0], [to1, from1]], vectors) = (copies, len as u64 / 16);
        let blocks = vectors.div_ceil(THREADS.into()) as u32;
        // SAFETY: the caller upholds this function's safety contract.
        unsafe {
            self.launch(
                4,
                [blocks, 2 * THREADS],
                [to0, from0, to1, from1, vectors, times as u64],
                stream,
            )
        }
    }

    /// Chases pointers on one multiprocessor, and stores the last address at `end`.
    pub unsafe fn chase(
        &self,
        start: DevicePtr,
        steps: usize,
        multiprocessor: u32,
        end: DevicePtr,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        // SAFETY: the caller upholds this function's safety contract.
        unsafe {
            self.launch(
                3,
                [self.blocks, 1],
                [start, steps as u64, multiprocessor.into(), end],
                stream,
            )
        }
    }
}

impl Drop for Kernels<'_> {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: we own the module.
        let _ = unsafe { call!(cuModuleUnload(self.module)) };
    }
}
