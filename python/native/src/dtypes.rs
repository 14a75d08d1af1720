//! Element types, as Python and DLPack name them.

use busway::Dtype::{self, *};
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use pyo3::{exceptions::PyTypeError, prelude::*};

use crate::errors::exception;

pub fn named(name: &str) -> PyResult<Dtype> {
    Dtype::from_name(name).ok_or_else(|| {
        let names: Vec<_> = Dtype::ALL.iter().map(|dtype| dtype.name()).collect();
        PyTypeError::new_err(format!(
            "the dtype {name:?} is not supported on a GPU. These are: {}",
            names.join(", ")
        ))
    })
}

pub fn to_dlpack(dtype: Dtype) -> DLDataType {
    let code = match dtype {
        Bool => Code::BOOL,
        I8 | I16 | I32 | I64 => Code::INT,
        U8 | U16 | U32 | U64 => Code::UINT,
        F16 | F32 | F64 => Code::FLOAT,
        Bf16 => Code::BFLOAT,
        C32 | C64 | C128 => Code::COMPLEX,
        F8E3m4 => Code::FLOAT8_E3M4,
        F8E4m3 => Code::FLOAT8_E4M3,
        F8E4m3B11Fnuz => Code::FLOAT8_E4M3B11FNUZ,
        F8E4m3Fn => Code::FLOAT8_E4M3FN,
        F8E4m3Fnuz => Code::FLOAT8_E4M3FNUZ,
        F8E5m2 => Code::FLOAT8_E5M2,
        F8E5m2Fnuz => Code::FLOAT8_E5M2FNUZ,
        F8E8m0Fnu => Code::FLOAT8_E8M0FNU,
        F4E2m1FnX2 => return DLDataType { code: Code::FLOAT4_E2M1FN, bits: 4, lanes: 2 },
        _ => Code::OPAQUEHANDLE,
    };
    DLDataType { code, bits: 8 * dtype.size() as u8, lanes: 1 }
}

pub fn from_dlpack(found: DLDataType) -> Option<Dtype> {
    Dtype::ALL.iter().copied().find(|&dtype| to_dlpack(dtype) == found)
}

/// What `dtype=` asks for.
#[pyclass(frozen, module = "busway._native")]
pub struct Narrowing(pub busway::Narrowing);

#[pymethods]
impl Narrowing {
    #[new]
    fn new(names: Vec<String>) -> PyResult<Self> {
        let widest = names.iter().map(|name| named(name)).collect::<PyResult<_>>()?;
        busway::Narrowing::new(widest).map(Self).map_err(exception)
    }

    fn of(&self, name: &str) -> String {
        Dtype::from_name(name).map_or(name, |dtype| self.0.of(dtype).name()).to_owned()
    }

    fn check_applies(&self, names: Vec<String>) -> PyResult<()> {
        let dtypes = names.iter().filter_map(|name| Dtype::from_name(name));
        self.0.check_applies(dtypes).map_err(exception)
    }
}
