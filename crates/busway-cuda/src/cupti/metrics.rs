//! The host side of CUPTI's profiler, which schedules metrics and evaluates them. It needs no GPU.

use std::{
    ffi::{CStr, CString, OsStr, c_char},
    mem::{self, MaybeUninit},
    os::unix::ffi::OsStrExt,
    path::Path,
    ptr,
};

use super::{generated::*, library::Error};

/// A GPU chip, such as GH100.
pub struct Chip {
    pub name: CString,
    /// The counter availability image, which CUPTI needs for chips that are newer than itself.
    pub availability: Option<Vec<u8>>,
}

/// Metrics that are collected together.
pub struct Metrics {
    pub(super) api: &'static Api,
    host: *mut CUpti_Profiler_Host_Object,
    pub(super) names: Vec<*const c_char>,
    pub(super) config: Vec<u8>,
}

// SAFETY: CUPTI's object is not tied to a thread, and the names are static.
unsafe impl Send for Metrics {}

impl Api {
    /// Loads the profiler's two libraries from CUPTI's folder. CUPTI loads them by name alone, so
    /// it would not find those of a pip wheel.
    pub fn load_profiler(&self) {
        let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: on success, the name is the loader's C string. The libraries are NVIDIA's own.
        unsafe {
            let function = self.cuptiSubscribe.map_or(ptr::null(), |function| function as _);
            if libc::dladdr(function, found.as_mut_ptr()) != 0 {
                let cupti = CStr::from_ptr(found.assume_init().dli_fname).to_bytes();
                for name in ["libnvperf_host.so", "libnvperf_target.so"] {
                    let path = Path::new(OsStr::from_bytes(cupti)).with_file_name(name);
                    mem::forget(libloading::Library::new(path));
                }
            }
        }
    }

    /// Call this before any other use of the profiler. It may be called again.
    pub fn start_profiler(&self) -> Result<(), Error> {
        // SAFETY: the parameter struct holds no pointers.
        unsafe {
            profiler_call!(
                self,
                cuptiProfilerInitialize(CUpti_Profiler_Initialize_Params..=pPriv {})
            )
        }
        .map(drop)
    }
}

impl Metrics {
    pub fn new(api: &'static Api, chip: &Chip, names: &[&'static CStr]) -> Result<Self, Error> {
        // SAFETY: each pointer is to something of the stated size that outlives its call.
        unsafe {
            let initialized = profiler_call!(
                api,
                cuptiProfilerHostInitialize(
                    CUpti_Profiler_Host_Initialize_Params..=pHostObject {
                        profilerType: CUpti_ProfilerType::CUPTI_PROFILER_TYPE_RANGE_PROFILER,
                        pChipName: chip.name.as_ptr(),
                        pCounterAvailabilityImage: chip
                            .availability
                            .as_deref()
                            .map_or(ptr::null(), <[u8]>::as_ptr),
                    }
                )
            )?;
            let names = names.iter().map(|name| name.as_ptr()).collect();
            let mut metrics =
                Self { api, host: initialized.pHostObject, names, config: Vec::new() };
            profiler_call!(
                api,
                cuptiProfilerHostConfigAddMetrics(
                    CUpti_Profiler_Host_ConfigAddMetrics_Params..=numMetrics {
                        pHostObject: metrics.host,
                        ppMetricNames: metrics.names.as_mut_ptr(),
                        numMetrics: metrics.names.len(),
                    }
                )
            )?;
            let size = profiler_call!(
                api,
                cuptiProfilerHostGetConfigImageSize(
                    CUpti_Profiler_Host_GetConfigImageSize_Params..=configImageSize {
                        pHostObject: metrics.host,
                    }
                )
            )?;
            metrics.config = vec![0; size.configImageSize];
            profiler_call!(
                api,
                cuptiProfilerHostGetConfigImage(
                    CUpti_Profiler_Host_GetConfigImage_Params..=pConfigImage {
                        pHostObject: metrics.host,
                        configImageSize: metrics.config.len(),
                        pConfigImage: metrics.config.as_mut_ptr(),
                    }
                )
            )?;
            Ok(metrics)
        }
    }

    /// Returns the number of passes, which is how many times a kernel must run to collect every
    /// metric.
    pub fn passes(&mut self) -> Result<usize, Error> {
        // SAFETY: the image has this size.
        let counted = unsafe {
            profiler_call!(
                self.api,
                cuptiProfilerHostGetNumOfPasses(
                    CUpti_Profiler_Host_GetNumOfPasses_Params..=numOfPasses {
                        configImageSize: self.config.len(),
                        pConfigImage: self.config.as_mut_ptr(),
                    }
                )
            )
        };
        Ok(counted?.numOfPasses)
    }

    /// Evaluates the metrics, in order, for one range of a counter data image.
    pub(super) fn values(&mut self, counters: &[u8], range: usize) -> Result<Vec<f64>, Error> {
        let mut values = vec![f64::NAN; self.names.len()];
        // SAFETY: there is a value for each name, and the image has this size.
        unsafe {
            profiler_call!(
                self.api,
                cuptiProfilerHostEvaluateToGpuValues(
                    CUpti_Profiler_Host_EvaluateToGpuValues_Params..=pMetricValues {
                        pHostObject: self.host,
                        pCounterDataImage: counters.as_ptr(),
                        counterDataImageSize: counters.len(),
                        rangeIndex: range,
                        ppMetricNames: self.names.as_mut_ptr(),
                        numMetrics: self.names.len(),
                        pMetricValues: values.as_mut_ptr(),
                    }
                )
            )?;
        }
        Ok(values)
    }
}

impl Drop for Metrics {
    fn drop(&mut self) {
        // SAFETY: the object is ours.
        let _ = unsafe {
            profiler_call!(
                self.api,
                cuptiProfilerHostDeinitialize(
                    CUpti_Profiler_Host_Deinitialize_Params..=pHostObject {
                        pHostObject: self.host,
                    }
                )
            )
        };
    }
}
