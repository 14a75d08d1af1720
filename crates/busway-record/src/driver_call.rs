//! A driver API call, as CUPTI passes it to a callback.

use std::ffi::CStr;

use busway_cuda::{
    StreamRef,
    cupti::{CUpti_ApiCallbackSite, CUpti_CallbackData},
    sys::{CUresult, CUstream},
};

pub struct DriverCall<'a> {
    pub data: &'a CUpti_CallbackData,
    pub function: &'static str,
}

/// Strips the suffix that marks a function's variant for the per-thread default stream.
pub fn base_name(function: &str) -> &str {
    ["_ptds", "_ptsz"].iter().find_map(|suffix| function.strip_suffix(suffix)).unwrap_or(function)
}

impl<'a> DriverCall<'a> {
    /// # Safety
    /// `data` must be what CUPTI passed to the callback that is running.
    pub unsafe fn new(data: &'a CUpti_CallbackData) -> Option<Self> {
        if data.correlationData.is_null() || data.functionName.is_null() {
            return None;
        }
        // SAFETY: the name is a static C string.
        Some(Self { data, function: unsafe { CStr::from_ptr(data.functionName) }.to_str().ok()? })
    }

    pub fn is_entering(&self) -> bool {
        self.data.callbackSite == CUpti_ApiCallbackSite::CUPTI_API_ENTER
    }

    /// Returns `None` in the callback for the call's entry.
    pub fn result(&self) -> Option<CUresult> {
        let result = self.data.functionReturnValue.cast::<CUresult>();
        // SAFETY: in the callback for the call's exit, the pointer is null or points to the result.
        (!self.is_entering()).then(|| unsafe { result.as_ref() }.copied())?
    }

    pub fn has_succeeded(&self) -> bool {
        self.result() == Some(CUresult::CUDA_SUCCESS)
    }

    /// Returns the first 64-bit words of the call's parameters, which are laid out as a C struct.
    ///
    /// # Safety
    /// The parameters must be at least `COUNT` words long.
    pub unsafe fn param_words<const COUNT: usize>(&self) -> Option<[u64; COUNT]> {
        // SAFETY: the caller upholds this function's safety contract.
        unsafe { self.data.functionParams.cast::<[u64; COUNT]>().as_ref() }.copied()
    }

    /// # Safety
    /// `word` must be the call's stream parameter.
    pub unsafe fn stream(&self, word: u64) -> StreamRef<'a> {
        match word {
            0 if base_name(self.function) != self.function => StreamRef::PER_THREAD,
            // SAFETY: the program keeps its stream alive until the call returns.
            _ => unsafe { StreamRef::from_raw(word as CUstream) },
        }
    }
}
