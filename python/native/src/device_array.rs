//! An array on the GPU that belongs to no framework.

use std::{mem, sync::Arc};

use busway::{Dtype, Kind, Layout, cuda::DeviceBuffer};
use dlpark::{
    DlpackFlags, Managed, ManagedTensorBase,
    ffi::{DLDevice, DLManagedTensor, DLManagedTensorVersioned},
    metadata::Dynamic,
    python::{DlpackExporter, ExportRequest, export_dlpack},
};
use pyo3::{
    exceptions::{PyAttributeError, PyBufferError, PyTypeError},
    prelude::*,
    types::{PyDict, PyTuple},
};

use crate::{dtypes, errors::exception, gpu::Gpu};

/// Arrays below this size share one allocation, since each costs a call that waits for the GPU.
const SHARES_BELOW: usize = 256 << 10;
/// This matches the alignment of `cuMemAlloc`.
const ALIGNMENT: usize = 256;

/// Freeing waits for all of the GPU's streams, so no consumer's work can still be using it.
struct Allocation(Option<DeviceBuffer<'static>>);

impl Drop for Allocation {
    fn drop(&mut self) {
        if busway::host::fork::is_child() {
            mem::forget(self.0.take());
        }
    }
}

/// An array on the GPU, which PyTorch, CuPy, JAX and others take without a copy, by `from_dlpack`.
#[pyclass(frozen, module = "busway")]
pub struct DeviceArray {
    /// It is `None` only during `drop`.
    allocation: Option<Arc<Allocation>>,
    address: u64,
    layout: Layout,
    /// The number of its GPU.
    #[pyo3(get)]
    device: usize,
}

/// Strides are in elements.
type Spec = (Vec<usize>, Vec<isize>, String);

#[pyfunction]
pub fn allocate(
    py: Python<'_>,
    gpu: usize,
    specs: Vec<Spec>,
) -> PyResult<(Vec<DeviceArray>, Vec<u64>)> {
    let layout = |(shape, strides, name): Spec| {
        let dtype = dtypes::named(&name)?;
        let strides: Vec<_> = strides.iter().map(|stride| stride * dtype.size() as isize).collect();
        Layout::new(dtype, &shape, &strides).map_err(exception)
    };
    let (layouts, on) =
        (specs.into_iter().map(layout).collect::<PyResult<Vec<_>>>()?, Gpu::get(py, gpu)?);
    let share = |layout: &Layout| {
        (layout.size() < SHARES_BELOW).then(|| layout.size().next_multiple_of(ALIGNMENT))
    };
    let new = |size| {
        DeviceBuffer::new(on.context, size)
            .map(|buffer| (buffer.ptr(), Arc::new(Allocation(Some(buffer)))))
    };
    // SAFETY: it is given no stream.
    let places: Vec<_> = unsafe {
        on.run(py, None, |_| {
            let shared_size = layouts.iter().filter_map(share).reduce(|sum, size| sum + size);
            let mut shared = shared_size.map(new).transpose()?;
            let place = |layout: &Layout| match share(layout).zip(shared.as_mut()) {
                Some((size, (next, shared))) => {
                    Ok((mem::replace(next, *next + size as u64), shared.clone()))
                }
                None => Ok(new(layout.size())?),
            };
            layouts.iter().map(place).collect()
        })
    }?;
    let array = |((address, allocation), layout)| {
        (DeviceArray { allocation: Some(allocation), address, layout, device: gpu }, address)
    };
    Ok(places.into_iter().zip(layouts).map(array).unzip())
}

#[pymethods]
impl DeviceArray {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.layout.shape())
    }

    /// The name of its elements' type, such as `"float32"`.
    #[getter]
    fn dtype(&self) -> &str {
        self.layout.dtype().name()
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.layout.size()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!(
            "DeviceArray(shape={}, dtype={}, device={})",
            self.shape(py)?,
            self.dtype(),
            self.device
        ))
    }

    /// Without this NumPy would wrap it as an object.
    #[pyo3(signature = (*_arguments, **_options))]
    fn __array__(
        &self,
        _arguments: &Bound<'_, PyTuple>,
        _options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        Err(PyTypeError::new_err("this array is on the GPU. Fetch it with busway.to_host"))
    }

    fn __dlpack_device__(&self) -> (u32, usize) {
        (DlpackExporter::device(self).device_type.0, self.device)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        export_dlpack(self, py, ExportRequest::parse(stream, max_version, dl_device, copy)?)
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let dtype = self.layout.dtype();
        let letter = match (dtype, dtype.kind()) {
            (Dtype::F16 | Dtype::F32 | Dtype::F64, _) => 'f',
            (Dtype::C64 | Dtype::C128, _) => 'c',
            (_, Kind::Bool) => 'b',
            (_, Kind::Integer) if dtype.name().starts_with('u') => 'u',
            (_, Kind::Integer) => 'i',
            _ => return Err(PyAttributeError::new_err(format!("only DLPack carries {dtype}"))),
        };
        let (interface, order) = (PyDict::new(py), if dtype.size() == 1 { '|' } else { '<' });
        interface.set_item("version", 3)?;
        interface.set_item("shape", self.shape(py)?)?;
        interface.set_item("strides", PyTuple::new(py, self.layout.strides())?)?;
        interface.set_item("typestr", format!("{order}{letter}{}", dtype.size()))?;
        interface.set_item("data", (if self.nbytes() == 0 { 0 } else { self.address }, false))?;
        Ok(interface)
    }
}

impl DeviceArray {
    fn export<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let dtype = self.layout.dtype();
        let strides: Vec<_> =
            self.layout.strides().iter().map(|stride| stride / dtype.size() as isize).collect();
        let prepared = Dynamic::new(self.layout.shape(), &strides[..]).prepare_as::<M>();
        let prepared = prepared.map_err(|error| PyBufferError::new_err(error.to_string()))?;
        let mut tensor = prepared.initialize(Box::new(self.allocation.clone()));
        tensor
            .set_data(self.address as _)
            .set_device(DlpackExporter::device(self))
            .set_dtype(dtypes::to_dlpack(dtype));
        // SAFETY: the tensor describes this array, and holds its allocation.
        Ok(unsafe { tensor.finish() })
    }
}

impl DlpackExporter for DeviceArray {
    fn device(&self) -> DLDevice {
        DLDevice::cuda(self.device as i32)
    }

    fn flags(&self) -> DlpackFlags {
        DlpackFlags::empty()
    }

    /// It was complete before Python saw it, so any stream may use it.
    fn prepare_export(&self, _: Python<'_>, _: &ExportRequest<'_>) -> PyResult<()> {
        Ok(())
    }

    fn export_legacy(&self, _: Python<'_>) -> PyResult<Managed<DLManagedTensor>> {
        self.export()
    }

    fn export_versioned(&self, _: Python<'_>) -> PyResult<Managed<DLManagedTensorVersioned>> {
        self.export()
    }
}

impl Drop for DeviceArray {
    fn drop(&mut self) {
        if let Some(last) = self.allocation.take().and_then(Arc::into_inner) {
            Python::try_attach(|py| py.detach(|| drop(last)));
        }
    }
}
