//! Finds where an array's elements are, from what its adapter exported.

use std::{
    ffi::{c_char, c_int},
    mem::MaybeUninit,
    slice,
};

use busway::Layout;
use dlpark::{
    TensorRef,
    ffi::{
        DLDeviceType, DLPACK_MAJOR_VERSION, DLPackDLTensorFromPyObjectNoSync as Describe,
        DLPackExchangeAPI, DLPackExchangeAPIHeader,
    },
    python::{ImportedDlpack, from_dlpack},
};
use pyo3::{
    intern,
    prelude::*,
    pybacked::PyBackedStr,
    types::{PyCapsule, PyTuple, PyType},
};

use smallvec::SmallVec;

use crate::{dtypes, errors::exception, packed::Packed};

/// A view is valid while the exported object lives.
pub struct View {
    /// The address of the first element.
    pub address: u64,
    pub layout: Layout,
    /// It is `None` for an array on the host.
    pub gpu: Option<usize>,
    _capsule: Option<ImportedDlpack>,
}

/// NumPy's `PyArrayInterface`.
#[repr(C)]
struct ArrayInterface {
    two: c_int,
    axes: c_int,
    kind: c_char,
    element: c_int,
    flags: c_int,
    shape: *const usize,
    strides: *const isize,
    data: *mut u8,
}

/// Each export is a NumPy array with the name of its type, a DLPack capsule, or a tensor with DLPack's
/// C functions. Returns `None` for `None`, and for one that is no plain array.
pub fn of_all<'py>(exports: &[Bound<'py, PyAny>]) -> PyResult<Vec<Option<View>>> {
    let mut known: Option<(Bound<'_, PyType>, Describe)> = None;
    let mut view = |export: &Bound<'py, PyAny>| {
        if export.is_none() || export.is_exact_instance_of::<Packed>() {
            return Ok(None);
        }
        if let Ok(pair) = export.cast_exact::<PyTuple>() {
            return of_numpy(&pair.get_item(0)?, &pair.get_item(1)?.extract::<PyBackedStr>()?)
                .map(Some);
        }
        if export.is_exact_instance_of::<PyCapsule>() {
            let capsule = from_dlpack(export.as_borrowed(), None, None)?;
            let view = capsule.validate().ok().and_then(of_dlpack);
            return Ok(view.map(|view| View { _capsule: Some(capsule), ..view }));
        }
        if !known.as_ref().is_some_and(|known| export.is_exact_instance(&known.0)) {
            known = Some((export.get_type(), dlpack_describe_function(&export.get_type())?));
        }
        let Some(describe) = known.as_ref().and_then(|known| known.1) else { return Ok(None) };
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the function is this object's class's, and fills the tensor or sets an exception.
        unsafe {
            if describe(export.as_ptr().cast(), tensor.as_mut_ptr()) != 0 {
                drop(PyErr::take(export.py()));
                return Ok(None);
            }
            Ok(TensorRef::from_raw(tensor.assume_init_ref()).ok().and_then(of_dlpack))
        }
    };
    let mut views = Vec::with_capacity(exports.len());
    for export in exports {
        views.push(view(export)?);
    }
    Ok(views)
}

/// dlpark's own call is not used, because it also asks for the stream.
fn dlpack_describe_function(class: &Bound<'_, PyType>) -> PyResult<Describe> {
    let capsule = class
        .getattr(intern!(class.py(), "__dlpack_c_exchange_api__"))?
        .cast_into::<PyCapsule>()?;
    let table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?;
    // SAFETY: every version starts with the header, and the table lasts as long as the process.
    unsafe {
        let is_known =
            table.cast::<DLPackExchangeAPIHeader>().as_ref().version.major == DLPACK_MAJOR_VERSION;
        Ok(is_known
            .then(|| table.cast::<DLPackExchangeAPI>().as_ref().dltensor_from_py_object_no_sync)
            .flatten())
    }
}

fn of_dlpack(tensor: TensorRef<'_>) -> Option<View> {
    let dtype = dtypes::from_dlpack(tensor.dtype())?;
    let gpu = match tensor.device().device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => None,
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Some(tensor.device().device_id as usize),
        _ => return None,
    };
    let shape: SmallVec<[_; 8]> = tensor.shape().iter().map(|&len| len as usize).collect();
    let in_bytes = |&stride: &i64| (stride as isize).saturating_mul(dtype.size() as isize);
    let layout = match tensor.strides() {
        Some(strides) => {
            Layout::new(dtype, &shape, &strides.iter().map(in_bytes).collect::<SmallVec<[_; 8]>>())
        }
        None => Layout::row_major(dtype, &shape),
    };
    // A tensor whose storage was freed or never made keeps its shape.
    let layout = layout.ok().filter(|layout| layout.size() == 0 || !tensor.data_ptr().is_null())?;
    let address = (tensor.data_ptr() as u64).wrapping_add(tensor.byte_offset());
    Some(View { address, layout, gpu, _capsule: None })
}

/// NumPy's DLPack lacks read-only arrays before 2.1, bfloat16, and strides that split an element.
fn of_numpy(array: &Bound<'_, PyAny>, dtype: &str) -> PyResult<View> {
    let capsule =
        array.getattr(intern!(array.py(), "__array_struct__"))?.cast_into::<PyCapsule>()?;
    // SAFETY: the capsule of a NumPy array holds this, with `axes` lengths and strides.
    unsafe {
        let found = capsule.pointer_checked(None)?.cast::<ArrayInterface>().as_ref();
        let (shape, strides) = match found.axes as usize {
            0 => Default::default(),
            axes => (
                slice::from_raw_parts(found.shape, axes),
                slice::from_raw_parts(found.strides, axes),
            ),
        };
        let layout = Layout::new(dtypes::named(dtype)?, shape, strides).map_err(exception)?;
        Ok(View { address: found.data as u64, layout, gpu: None, _capsule: None })
    }
}
