//! Loading and launching our kernels.

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::OnceLock,
};

use crate::{Result, StreamRef, call, query, sys::CUfunction};

/// # Safety
/// The arguments must match the kernel's parameters. The driver copies them before it returns.
pub unsafe fn launch(
    function: CUfunction,
    [blocks, threads]: [u32; 2],
    arguments: &mut [*mut c_void],
    stream: StreamRef<'_>,
) -> Result<()> {
    let (on, arguments, none) = (stream.as_raw(), arguments.as_mut_ptr(), ptr::null_mut());
    // SAFETY: the caller upholds this function's safety contract.
    unsafe { call!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, on, arguments, none)) }
}

/// A kernel that is loaded with `cuLibraryLoadData`. It is not tied to a context, so one serves the
/// whole process.
pub struct LibraryKernel {
    /// The PTX must be null-terminated.
    ptx: &'static str,
    name: &'static CStr,
    loaded: OnceLock<usize>,
}

impl LibraryKernel {
    pub const fn new(ptx: &'static str, name: &'static CStr) -> Self {
        Self { ptx, name, loaded: OnceLock::new() }
    }

    fn function(&self) -> Result<CUfunction> {
        if let Some(&kernel) = self.loaded.get() {
            return Ok(kernel as CUfunction);
        }
        let (image, no_jit, no_options, none) =
            (self.ptx.as_ptr().cast(), ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the image and the name are C strings, and there are no options.
        let kernel = unsafe {
            let library =
                query!(|out| cuLibraryLoadData(out, image, no_jit, none, 0, no_options, none, 0))?;
            query!(|out| cuLibraryGetKernel(out, library, self.name.as_ptr()))?
        };
        Ok(*self.loaded.get_or_init(|| kernel as usize) as CUfunction)
    }

    /// # Safety
    /// The argument must be the kernel's only parameter. What it points to must stay valid until
    /// the kernel has run.
    pub unsafe fn launch<T>(
        &self,
        grid: [u32; 2],
        argument: &T,
        stream: StreamRef<'_>,
    ) -> Result<()> {
        let argument = ptr::from_ref(argument).cast_mut().cast();
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { launch(self.function()?, grid, &mut [argument], stream) }
    }
}
