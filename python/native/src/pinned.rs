//! Tells whether queued GPU work could be using a host array.

use std::slice;

use busway::cuda::{Error, MemoryKind, PointerInfo, sys::CUresult};
use pyo3::{prelude::*, types::PyInt};

use crate::{errors::exception, gpu::Gpu, view};

/// Each item is a host address, or an export. Without a `gpu` this does not start CUDA.
#[pyfunction]
pub fn any_pinned(
    py: Python<'_>,
    items: Vec<Bound<'_, PyAny>>,
    gpu: Option<usize>,
) -> PyResult<bool> {
    let gpu = gpu.map(|number| Gpu::get(py, number)).transpose()?;
    let _current = gpu.map(|gpu| gpu.context.enter()).transpose().map_err(exception)?;
    for item in &items {
        if host_address(item)?.is_some_and(may_be_pinned) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn host_address(item: &Bound<'_, PyAny>) -> PyResult<Option<u64>> {
    if item.is_exact_instance_of::<PyInt>() {
        return item.extract().map(Some);
    }
    let view = view::of_all(slice::from_ref(item))?.remove(0);
    Ok(view.filter(|view| view.gpu.is_none()).map(|view| view.address))
}

/// Managed memory counts, since a kernel can write to it too.
fn may_be_pinned(address: u64) -> bool {
    match PointerInfo::of(address) {
        Ok(info) => info.kind != MemoryKind::Pageable,
        Err(Error::NoDriver(_)) => false,
        Err(error) => error.code() != Some(CUresult::CUDA_ERROR_NOT_INITIALIZED),
    }
}
