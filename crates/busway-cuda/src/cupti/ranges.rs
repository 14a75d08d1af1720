//! CUPTI's range profiler, which collects counters for the ranges of work that the caller marks.
//!
//! In this mode CUPTI never replays a kernel, so the metrics must fit in one pass.

use std::{
    ffi::{CStr, CString},
    ptr,
};

use super::{
    generated::*,
    library::Error,
    metrics::{Chip, Metrics},
};
use crate::{Context, Device};

impl Chip {
    /// Identifies a GPU's chip. This fails while anything is profiling that GPU.
    pub fn of(api: &Api, context: Context, device: Device) -> Result<Self, Error> {
        // SAFETY: the first call for the image gives its size, and the name is a C string.
        unsafe {
            let availability = |image: *mut u8, size| {
                profiler_call!(
                    api,
                    cuptiProfilerGetCounterAvailability(
                        CUpti_Profiler_GetCounterAvailability_Params..=pCounterAvailabilityImage {
                            ctx: context.as_raw().cast(),
                            counterAvailabilityImageSize: size,
                            pCounterAvailabilityImage: image,
                        }
                    )
                )
            };
            let mut image = vec![0; availability(ptr::null_mut(), 0)?.counterAvailabilityImageSize];
            availability(image.as_mut_ptr(), image.len())?;
            let named = profiler_call!(
                api,
                cuptiDeviceGetChipName(
                    CUpti_Device_GetChipName_Params..=pChipName {
                        deviceIndex: device.as_raw() as usize,
                    }
                )
            )?;
            Ok(Self { name: c_str(named.pChipName).to_owned(), availability: Some(image) })
        }
    }
}

/// # Safety
/// `start` must be null or a C string that outlives the result.
unsafe fn c_str<'a>(start: *const std::ffi::c_char) -> &'a CStr {
    // SAFETY: the caller upholds this function's safety contract.
    if start.is_null() { c"" } else { unsafe { CStr::from_ptr(start) } }
}

/// A range profiler for one context, which must be current for each use and for the drop.
pub struct RangeProfiler {
    object: *mut CUpti_RangeProfiler_Object,
    metrics: Metrics,
    /// The counter data image, to which CUPTI keeps a pointer.
    counters: Vec<u8>,
    max_ranges: usize,
    is_started: bool,
}

// SAFETY: CUPTI's object is not tied to a thread.
unsafe impl Send for RangeProfiler {}

impl RangeProfiler {
    /// The profiler holds up to `max_ranges` ranges between calls to [`take`](Self::take).
    pub fn new(context: Context, metrics: Metrics, max_ranges: usize) -> Result<Self, Error> {
        let api = metrics.api;
        // SAFETY: CUPTI checks the context, and there are this many names.
        unsafe {
            let enabled = profiler_call!(
                api,
                cuptiRangeProfilerEnable(
                    CUpti_RangeProfiler_Enable_Params..=pRangeProfilerObject {
                        ctx: context.as_raw().cast(),
                    }
                )
            )?;
            let object = enabled.pRangeProfilerObject;
            let mut this =
                Self { object, metrics, counters: Vec::new(), max_ranges, is_started: false };
            let size = profiler_call!(
                api,
                cuptiRangeProfilerGetCounterDataSize(
                    CUpti_RangeProfiler_GetCounterDataSize_Params..=counterDataSize {
                        pRangeProfilerObject: object,
                        pMetricNames: this.metrics.names.as_mut_ptr(),
                        numMetrics: this.metrics.names.len(),
                        maxNumOfRanges: max_ranges,
                        maxNumRangeTreeNodes: max_ranges as u32,
                    }
                )
            )?;
            this.counters = vec![0; size.counterDataSize];
            Ok(this)
        }
    }

    fn start(&mut self) -> Result<(), Error> {
        let (api, object) = (self.metrics.api, self.object);
        // SAFETY: both images have these sizes, and stay where they are until the profiler is disabled.
        unsafe {
            profiler_call!(
                api,
                cuptiRangeProfilerCounterDataImageInitialize(
                    CUpti_RangeProfiler_CounterDataImage_Initialize_Params..=pCounterData {
                        pRangeProfilerObject: object,
                        counterDataSize: self.counters.len(),
                        pCounterData: self.counters.as_mut_ptr(),
                    }
                )
            )?;
            profiler_call!(
                api,
                cuptiRangeProfilerSetConfig(
                    CUpti_RangeProfiler_SetConfig_Params..=targetNestingLevel {
                        pRangeProfilerObject: object,
                        configSize: self.metrics.config.len(),
                        pConfig: self.metrics.config.as_ptr(),
                        counterDataImageSize: self.counters.len(),
                        pCounterDataImage: self.counters.as_mut_ptr(),
                        range: CUpti_ProfilerRange::CUPTI_UserRange,
                        replayMode: CUpti_ProfilerReplayMode::CUPTI_UserReplay,
                        maxRangesPerPass: self.max_ranges,
                        numNestingLevels: 1,
                        minNestingLevel: 1,
                        targetNestingLevel: 1,
                    }
                )
            )?;
            profiler_call!(
                api,
                cuptiRangeProfilerStart(
                    CUpti_RangeProfiler_Start_Params..=pRangeProfilerObject {
                        pRangeProfilerObject: object,
                    }
                )
            )?;
        }
        self.is_started = true;
        Ok(())
    }

    /// Opens a range. Its number must be unique, since CUPTI merges ranges that have the same name.
    pub fn open(&mut self, number: usize) -> Result<(), Error> {
        if !self.is_started {
            self.start()?;
        }
        let name = CString::new(number.to_string()).unwrap_or_default();
        // SAFETY: the name outlives the call.
        unsafe {
            profiler_call!(
                self.metrics.api,
                cuptiRangeProfilerPushRange(
                    CUpti_RangeProfiler_PushRange_Params..=pRangeName {
                        pRangeProfilerObject: self.object,
                        pRangeName: name.as_ptr(),
                    }
                )
            )
        }
        .map(drop)
    }

    pub fn close(&mut self) -> Result<(), Error> {
        // SAFETY: the object is ours.
        unsafe {
            profiler_call!(
                self.metrics.api,
                cuptiRangeProfilerPopRange(
                    CUpti_RangeProfiler_PopRange_Params..=pRangeProfilerObject {
                        pRangeProfilerObject: self.object,
                    }
                )
            )
        }
        .map(drop)
    }

    /// Waits for the whole context, and returns the number and the metric values of each closed
    /// range.
    pub fn take(&mut self) -> Result<Vec<(usize, Vec<f64>)>, Error> {
        let (api, object) = (self.metrics.api, self.object);
        if !std::mem::take(&mut self.is_started) {
            return Ok(Vec::new());
        }
        let mut ranges = Vec::new();
        // SAFETY: the image has this size, and a range's name lasts until the next call.
        unsafe {
            profiler_call!(
                api,
                cuptiRangeProfilerStop(
                    CUpti_RangeProfiler_Stop_Params..=isAllPassSubmitted {
                        pRangeProfilerObject: object,
                    }
                )
            )?;
            profiler_call!(
                api,
                cuptiRangeProfilerDecodeData(
                    CUpti_RangeProfiler_DecodeData_Params..=numOfRangeDropped {
                        pRangeProfilerObject: object,
                    }
                )
            )?;
            let info = profiler_call!(
                api,
                cuptiRangeProfilerGetCounterDataInfo(
                    CUpti_RangeProfiler_GetCounterDataInfo_Params..=numTotalRanges {
                        pCounterDataImage: self.counters.as_ptr(),
                        counterDataImageSize: self.counters.len(),
                    }
                )
            )?;
            for index in 0..info.numTotalRanges {
                let range = profiler_call!(
                    api,
                    cuptiRangeProfilerCounterDataGetRangeInfo(
                        CUpti_RangeProfiler_CounterData_GetRangeInfo_Params..=rangeName {
                            pCounterDataImage: self.counters.as_ptr(),
                            counterDataImageSize: self.counters.len(),
                            rangeIndex: index,
                            rangeDelimiter: c"/".as_ptr(),
                        }
                    )
                )?;
                if let Ok(number) = c_str(range.rangeName).to_string_lossy().parse() {
                    ranges.push((number, self.metrics.values(&self.counters, index)?));
                }
            }
        }
        Ok(ranges)
    }
}

impl Drop for RangeProfiler {
    fn drop(&mut self) {
        // SAFETY: the object is ours.
        let _ = unsafe {
            profiler_call!(
                self.metrics.api,
                cuptiRangeProfilerDisable(
                    CUpti_RangeProfiler_Disable_Params..=pRangeProfilerObject {
                        pRangeProfilerObject: self.object,
                    }
                )
            )
        };
    }
}
