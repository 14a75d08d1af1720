//! Packed arrays.

use std::{
    slice,
    sync::{Arc, PoisonError},
};

use busway::{Layout, RawDeviceMemory};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::PyTuple,
};

use crate::{
    dtypes::Narrowing,
    gpu::{self, Gpu},
    target::Target,
};

/// A losslessly compressed array, which needs less PCIe bandwidth to upload. `busway.pack` makes
/// one.
#[pyclass(frozen, module = "busway")]
pub struct Packed {
    /// It is `None` only during `drop`.
    bytes: Option<Arc<busway::Packed>>,
    layout: Layout,
    /// The name of the framework whose array it was.
    #[pyo3(get)]
    framework: String,
}

impl Packed {
    pub fn new(bytes: busway::Packed, layout: Layout, framework: String) -> Self {
        Self { bytes: Some(Arc::new(bytes)), layout, framework }
    }

    pub fn bytes(&self) -> &Arc<busway::Packed> {
        self.bytes.as_ref().expect("it has not been dropped")
    }

    pub fn allocate<'py>(
        &self,
        target: &Target<'_, 'py>,
        gpu: usize,
    ) -> PyResult<(Bound<'py, PyAny>, u64)> {
        if target.layout_for(&self.layout, self.layout.dtype()) != self.layout {
            return Err(PyValueError::new_err(
                "this framework takes arrays row by row. Make the array contiguous before you pack it",
            ));
        }
        let (mut arrays, addresses) = target.allocate(gpu, slice::from_ref(&self.layout))?;
        Ok((arrays.remove(0), addresses[0]))
    }

    /// Uploads and decompresses the array, as `transfers::send` uploads a plain one.
    pub fn send<'py>(
        &self,
        target: &Target<'_, 'py>,
        (py, number, stream): (Python<'py>, usize, Option<usize>),
        narrowing: &Narrowing,
    ) -> PyResult<Bound<'py, PyAny>> {
        if narrowing.0.of(self.layout.dtype()) != self.layout.dtype() {
            return Err(PyTypeError::new_err(
                "a packed array keeps its type. Give dtype= to busway.pack",
            ));
        }
        let (gpu, (array, address)) = (Gpu::get(py, number)?, self.allocate(target, number)?);
        // SAFETY: as in `transfers::send`, and the context never ends.
        unsafe {
            let place = &mut RawDeviceMemory::new(address, self.layout.size());
            gpu.run(py, stream, |on| {
                let _current = gpu.context.enter()?;
                let mut unpacker = gpu.unpacker.lock().unwrap_or_else(PoisonError::into_inner);
                unpacker.enqueue(place, self.bytes(), on)?;
                drop(unpacker);
                Ok(stream.map_or_else(|| on.synchronize(), |_| Ok(()))?)
            })?;
        }
        Ok(array)
    }
}

#[pymethods]
impl Packed {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout.shape())
    }

    #[getter]
    fn dtype(&self) -> &str {
        self.layout.dtype().name()
    }

    /// The size in bytes once decompressed.
    #[getter]
    fn nbytes(&self) -> usize {
        self.layout.size()
    }

    /// The compressed size in bytes, which is what an upload copies.
    #[getter]
    fn packed_nbytes(&self) -> usize {
        self.bytes().packed_size()
    }

    fn __repr__(&self) -> String {
        let ratio = self.nbytes().max(1) as f64 / self.packed_nbytes().max(1) as f64;
        format!(
            "Packed(shape={:?}, dtype={}, {ratio:.2}× smaller)",
            self.layout.shape(),
            self.dtype()
        )
    }

    /// Decompresses into a new array on the host.
    fn _unpack<'py>(&self, target: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        // This fails in a forked child, which does not inherit the memory.
        gpu::count(target.py())?;
        let (array, address) = self.allocate(&Target::new(target)?, 0)?;
        if self.nbytes() > 0 {
            // SAFETY: the array has this size, and nobody else has seen it.
            let out = unsafe { slice::from_raw_parts_mut(address as *mut u8, self.nbytes()) };
            target.py().detach(|| self.bytes().unpack_into(out));
        }
        Ok(array)
    }
}

impl Drop for Packed {
    fn drop(&mut self) {
        let bytes = self.bytes.take();
        Python::try_attach(|py| py.detach(|| drop(bytes)));
    }
}
