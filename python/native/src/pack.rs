//! `busway.pack`: compresses a host array.

use std::slice;

use busway::Source;
use pyo3::prelude::*;

use crate::{dtypes::Narrowing, errors::exception, gpu::Gpu, packed::Packed, view};

/// Returns `None` for an export that is not a plain array on the host.
#[pyfunction]
pub fn pack(
    export: Bound<'_, PyAny>,
    framework: String,
    keeps_order: bool,
    gpu: usize,
    narrowing: &Narrowing,
) -> PyResult<Option<Packed>> {
    let (py, found) = (export.py(), view::of_all(slice::from_ref(&export))?.remove(0));
    let Some(view) = found.filter(|view| view.gpu.is_none()) else { return Ok(None) };
    let (dtype, gpu) = (narrowing.0.of(view.layout.dtype()), Gpu::get(py, gpu)?);
    let layout =
        if keeps_order { view.layout.packed(dtype) } else { view.layout.packed_row_major(dtype) };
    // SAFETY: the export keeps its memory alive until we return, and there is no stream.
    let bytes = unsafe {
        let source =
            Source::from_raw(view.address as _, &view.layout, &layout).map_err(exception)?;
        gpu.run(py, None, |_| busway::Packed::new(gpu.engine, &source, dtype))?
    };
    Ok(Some(Packed::new(bytes, layout, framework)))
}
