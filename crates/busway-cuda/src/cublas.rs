//! The two cuBLAS routines that the experiments need, loaded at run time. Matrices are row-major.

use std::{
    env,
    ffi::{c_int, c_void},
    iter,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    ptr,
};

use libloading::Library;

use crate::{DevicePtr, Error, PrimaryContext, Result, StreamRef, installs, sys::CUstream};

/// This environment variable gives the library's path, and disables the search.
const PATH_VARIABLE: &str = "BUSWAY_CUBLAS";
const CUBLAS_OP_N: c_int = 0;

type Handle = *mut c_void;
// These follow cublas_api.h.
#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int, &f32, DevicePtr, c_int, DevicePtr, c_int, &f32, DevicePtr, c_int,
) -> c_int;
#[rustfmt::skip]
type Sgeam = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, &f32, DevicePtr, c_int, &f32, DevicePtr, c_int, DevicePtr, c_int,
) -> c_int;

/// A cuBLAS handle that is bound to one stream. Its context must be current for each call.
pub struct Cublas<'a> {
    context: &'a PrimaryContext,
    handle: Handle,
    library: &'static Library,
    sgemm: Sgemm,
    sgeam: Sgeam,
}

/// The arguments of an SGEMM: `result = left × right`, or `+=` if it accumulates.
#[derive(Debug, Clone, Copy)]
pub struct Product {
    pub left: DevicePtr,
    pub right: DevicePtr,
    pub result: DevicePtr,
    pub rows: usize,
    pub depth: usize,
    /// The distance between rows in all three matrices, in elements, and the result's number of
    /// columns.
    pub stride: usize,
    pub accumulates: bool,
}

fn check(function: &str, status: c_int) -> Result<()> {
    let failed = || Error::Cublas(format!("{function} failed with cuBLAS status {status}"));
    (status == 0).then_some(()).ok_or_else(failed)
}

/// # Safety
/// `F` must be the function's type.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller guarantees the type, and the library is never unloaded.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    found.map(|found| *found).map_err(|error| Error::Cublas(error.to_string()))
}

/// Finds and loads the library, which is never unloaded.
pub fn load() -> Result<&'static Library> {
    // SAFETY: cuBLAS's constructors have no preconditions.
    let open =
        |path: PathBuf| unsafe { Library::new(path) }.map(|found| &*Box::leak(Box::new(found)));
    if let Some(path) = env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()) {
        let explain = |error| {
            Error::Cublas(format!("{error}. Set {PATH_VARIABLE} to a libcublas.so, or unset it"))
        };
        return open(path.into()).map_err(explain);
    }
    let versions = installs::versions();
    let environments =
        installs::active_environments().into_iter().chain(iter::once_with(python_path).flatten());
    let wheels = environments
        .flat_map(|dir| ["nvidia/cu13/lib", "nvidia/cublas/lib"].map(|wheel| dir.join(wheel)));
    let folders = iter::once(PathBuf::new()).chain(installs::toolkits()).chain(wheels);
    let mut files = folders.flat_map(|dir| {
        versions.iter().map(move |version| dir.join(format!("libcublas.so.{version}")))
    });
    files.find_map(|file| open(file).ok()).ok_or_else(|| {
        let wheel = if versions[0] >= 13 { "nvidia-cublas" } else { "nvidia-cublas-cu12" };
        Error::Cublas(format!(
            "there is no cuBLAS. Run `pip install {wheel}`, or set {PATH_VARIABLE} to the library"
        ))
    })
}

/// Returns `sys.path` of the `python3` on PATH.
fn python_path() -> Vec<PathBuf> {
    let mut python = Command::new("python3");
    let output = python
        .args(["-c", "import sys; print(*sys.path, sep='\\n')"])
        .stdin(Stdio::null())
        .output();
    let text = output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    text.unwrap_or_default()
        .lines()
        .map(Path::new)
        .filter(|dir| dir.is_absolute())
        .map(Into::into)
        .collect()
}

impl<'a> Cublas<'a> {
    pub fn new(
        library: &'static Library,
        context: &'a PrimaryContext,
        stream: StreamRef<'a>,
    ) -> Result<Self> {
        let (_current, mut handle) = (context.enter()?, ptr::null_mut());
        // SAFETY: these are the functions' types, and the stream outlives the handle.
        unsafe {
            let create: unsafe extern "C" fn(&mut Handle) -> c_int =
                function(library, "cublasCreate_v2")?;
            let set_stream: unsafe extern "C" fn(Handle, CUstream) -> c_int =
                function(library, "cublasSetStream_v2")?;
            let (sgemm, sgeam) =
                (function(library, "cublasSgemm_v2")?, function(library, "cublasSgeam")?);
            check("cublasCreate", create(&mut handle))?;
            let cublas = Self { context, handle, library, sgemm, sgeam };
            check("cublasSetStream", set_stream(handle, stream.as_raw())).map(|()| cublas)
        }
    }

    /// # Safety
    /// The three matrices must stay accessible to the GPU until the stream has run the product.
    pub unsafe fn multiply(&self, product: Product) -> Result<()> {
        let Product { left, right, result, accumulates, .. } = product;
        let [rows, depth, stride] =
            [product.rows, product.depth, product.stride].map(|len| len as c_int);
        let (no_transpose, beta) = (CUBLAS_OP_N, f32::from(accumulates));
        // cuBLAS is column-major, so it sees each matrix transposed, and (AB)ᵀ = BᵀAᵀ.
        // SAFETY: the caller upholds this function's safety contract.
        check("cublasSgemm", unsafe {
            (self.sgemm)(
                self.handle,
                no_transpose,
                no_transpose,
                stride,
                rows,
                depth,
                &1.0,
                right,
                stride,
                left,
                stride,
                &beta,
                result,
                stride,
            )
        })
    }

    /// Adds two square matrices.
    ///
    /// # Safety
    /// As for [`multiply`](Self::multiply).
    pub unsafe fn add(&self, [left, right, result]: [DevicePtr; 3], size: usize) -> Result<()> {
        let (no_transpose, size) = (CUBLAS_OP_N, size as c_int);
        // SAFETY: the caller upholds this function's safety contract.
        check("cublasSgeam", unsafe {
            (self.sgeam)(
                self.handle,
                no_transpose,
                no_transpose,
                size,
                size,
                &1.0,
                left,
                size,
                &1.0,
                right,
                size,
                result,
                size,
            )
        })
    }
}

impl Drop for Cublas<'_> {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: this is the function's type, and we own the handle.
        let _ = unsafe {
            function::<unsafe extern "C" fn(Handle) -> c_int>(self.library, "cublasDestroy_v2")
                .map(|destroy| destroy(self.handle))
        };
    }
}
