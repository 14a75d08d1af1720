//! The errors of this crate. Each message says how to fix the problem.

use std::{ffi::CStr, fmt, ptr};

use crate::{library, sys::CUresult};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The driver's library did not load. This holds the loader's message.
    NoDriver(String),
    /// The driver lacks this function.
    OldDriver(&'static str),
    /// cuBLAS is missing, or a call to it failed.
    Cublas(String),
    /// The stream is capturing a graph, or is ordered against one that is.
    Capturing,
    /// The context was destroyed, or is not a GPU's primary context.
    NotPrimary,
    /// A driver function returned an error.
    Call { function: &'static str, code: CUresult },
}

impl Error {
    #[inline]
    pub fn check(function: &'static str, code: CUresult) -> Result<()> {
        if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(Self::Call { function, code }) }
    }

    /// The driver's error code, if a call was made.
    pub fn code(&self) -> Option<CUresult> {
        match self {
            Self::Call { code, .. } => Some(*code),
            _ => None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::NoDriver(ref cause) => write!(
                f,
                "no NVIDIA driver was found ({cause}). Install the driver, or start the container \
                 with `--gpus all`"
            ),
            Self::Cublas(ref message) => f.write_str(message),
            Self::Capturing => f.write_str(
                "the stream is capturing a graph, which cannot hold this copy. Copy before the \
                 capture",
            ),
            Self::NotPrimary => f.write_str(
                "the context has ended, or is not a GPU's primary context. Keep its \
                 `PrimaryContext` until the engine is made, or use `Engine::borrowing`",
            ),
            Self::OldDriver(function) => write!(
                f,
                "the NVIDIA driver is too old: it has no {function}. Install version 525 \
                 (CUDA 12.0) or later"
            ),
            Self::Call { code: CUresult::CUDA_ERROR_NO_DEVICE, .. } => f.write_str(
                "the NVIDIA driver sees no GPU. Check CUDA_VISIBLE_DEVICES and `nvidia-smi -L`",
            ),
            Self::Call { code: CUresult::CUDA_ERROR_STUB_LIBRARY, .. } => f.write_str(
                "libcuda.so.1 is the toolkit's stub, not a driver. Remove the `stubs` folder from \
                 LD_LIBRARY_PATH",
            ),
            Self::Call { code: CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, .. } => f.write_str(
                "libcuda.so.1 does not match the kernel's NVIDIA module. After a driver update, \
                 reboot",
            ),
            Self::Call { function, code } => match name_of(code) {
                Some(name) => write!(f, "{function} failed with {name}"),
                None => write!(f, "{function} failed with CUDA error {}", code.0),
            },
        }
    }
}

impl std::error::Error for Error {}

fn name_of(code: CUresult) -> Option<&'static str> {
    let get_name = library::loaded()?.cuGetErrorName?;
    let mut name = ptr::null();
    // SAFETY: on success the driver stores a pointer to a static C string.
    unsafe {
        (get_name(code, &mut name) == CUresult::CUDA_SUCCESS)
            .then(|| CStr::from_ptr(name))?
            .to_str()
            .ok()
    }
}
