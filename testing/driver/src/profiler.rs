//! CUPTI's range profiler with user ranges, on a chip that resembles Ada.
//!
//! It aborts on any use that NVIDIA's headers and guide do not allow. Where they are vague it
//! assumes the worst: each call that reaches the GPU waits for the whole context, and is forbidden
//! during a graph capture.

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString, c_char},
    ptr, slice,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use busway_cuda::cupti::*;

use crate::{allocation::DEVICE_BIT, context_stack, kernel_table, settings::setting, state::state};

/// The first six are L2 metrics, of which four fit in one pass.
const METRICS: [&CStr; 10] = [
    c"lts__t_sectors_srcunit_tex_aperture_sysmem_op_read.sum",
    c"lts__t_sectors_srcunit_tex_aperture_sysmem_op_write.sum",
    c"lts__t_sectors_srcunit_tex_aperture_device_op_read.sum",
    c"lts__t_sectors_srcunit_tex_aperture_device_op_write.sum",
    c"lts__t_requests_srcunit_tex_aperture_sysmem.sum",
    c"lts__t_requests_srcunit_tex_aperture_device_op_read.sum",
    c"dram__bytes_read.sum",
    c"dram__bytes_write.sum",
    c"l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
    c"gpu__time_duration.sum",
];
const AVAILABILITY: [u8; 24] = [7; 24];

/// Bytes read and written in system memory, then in device memory.
type Traffic = [u64; 4];

/// A counter data image.
#[repr(C)]
struct Image {
    is_initialized: bool,
    count: usize,
    ranges: [([u8; 16], Traffic); 1024],
}

#[derive(Default)]
struct Profiler {
    device: i32,
    /// The counter data image's address, and the maximum number of ranges.
    config: Option<(usize, usize)>,
    is_started: bool,
    is_in_range: bool,
    ranges: Vec<(CString, Traffic)>,
}

/// The key is the context's handle, which also serves as the profiler's.
static PROFILERS: Mutex<BTreeMap<usize, Profiler>> = Mutex::new(BTreeMap::new());
static IS_INITIALIZED: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicUsize = AtomicUsize::new(0);

pub struct Launch {
    pub name: &'static CStr,
    traffic: Traffic,
}

impl Launch {
    /// Of busway's kernels, only `copy` is given any traffic.
    pub fn of(function: &CStr, arguments: &[(u64, usize)]) -> Option<Self> {
        let mut traffic = [0; 4];
        // SAFETY: these are the two functions' arguments, and `copy` takes three.
        let name = unsafe {
            match function.to_bytes() {
                b"cuLaunchKernelEx" => CStr::from_ptr(arguments[1].0 as _),
                b"cuLaunchKernel" if kernel_table::name_of(arguments[0].0 as usize) == c"copy" => {
                    let [to, from, words] =
                        (arguments[9].0 as *const [*const u64; 3]).read().map(|argument| *argument);
                    for (address, direction) in [(from, 0), (to, 1)] {
                        traffic[2 * usize::from(address & DEVICE_BIT != 0) + direction] = 4 * words;
                    }
                    c"copy"
                }
                b"cuLaunchKernel" => kernel_table::name_of(arguments[0].0 as usize),
                _ => return None,
            }
        };
        Some(Self { name, traffic })
    }
}

pub fn count(launch: &Launch) {
    let Ok(context) = context_stack::current() else { return };
    let mut profilers = PROFILERS.lock().unwrap();
    if let Some(profiler) = profilers.get_mut(&context).filter(|profiler| profiler.is_in_range) {
        let sums = &mut profiler.ranges.last_mut().unwrap().1;
        sums.iter_mut().zip(launch.traffic).for_each(|(sum, bytes)| *sum += bytes);
    }
}

fn with_profiler<T>(
    object: *mut CUpti_RangeProfiler_Object,
    action: impl FnOnce(&mut Profiler) -> T,
) -> T {
    assert_eq!(
        context_stack::current(),
        Ok(object as usize),
        "the profiler's context is not current"
    );
    assert!(!state().is_any_capturing(), "the profiler was used during a capture");
    context_stack::synchronize(object as usize);
    action(
        PROFILERS.lock().unwrap().get_mut(&(object as usize)).expect("the profiler is not enabled"),
    )
}

unsafe fn metrics(names: *const *const c_char, count: usize) -> Option<Vec<usize>> {
    // SAFETY: the caller passes that many C strings.
    let names =
        unsafe { slice::from_raw_parts(names, count).iter().map(|&name| CStr::from_ptr(name)) };
    names.map(|name| METRICS.iter().position(|&known| known == name)).collect()
}

unsafe fn image<'a>(start: *const u8, size: usize) -> &'a mut Image {
    assert!(size == size_of::<Image>() && start.cast::<Image>().is_aligned());
    // SAFETY: the caller's buffer has the size and alignment.
    unsafe { &mut *start.cast_mut().cast() }
}

/// A host object is a list of metrics, and a config image holds their number of passes.
unsafe fn host<'a>(object: *mut CUpti_Profiler_Host_Object) -> &'a mut Vec<usize> {
    // SAFETY: the caller passes what `cuptiProfilerHostInitialize` gave.
    unsafe { &mut *object.cast() }
}

/// Exports profiler functions. Each is listed with the `structSize` that NVIDIA's header gives its
/// parameters.
macro_rules! profiler_exports {
    ($(fn $name:ident($params:ident: $type:ty, $size:literal) $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name($params: &mut $type) -> CUptiResult {
                assert!($params.structSize == $size && $params.pPriv.is_null(), stringify!($name));
                assert!(IS_INITIALIZED.load(SeqCst) || stringify!($name) == "cuptiProfilerInitialize");
                if setting("PROFILER_FAILS") == Some(CALLS.fetch_add(1, SeqCst)) {
                    return CUptiResult(setting("PROFILER_ERROR").unwrap_or(999) as u32);
                }
                // SAFETY: the caller keeps CUPTI's contract for each pointer.
                #[allow(unused_unsafe)]
                unsafe { $body };
                CUptiResult::CUPTI_SUCCESS
            }
        )*
    };
}

profiler_exports! {
    fn cuptiProfilerInitialize(params: CUpti_Profiler_Initialize_Params, 16) { IS_INITIALIZED.store(true, SeqCst) }
    fn cuptiDeviceGetChipName(params: CUpti_Device_GetChipName_Params, 32) { params.pChipName = c"TEST100".as_ptr() }
    fn cuptiProfilerGetCounterAvailability(params: CUpti_Profiler_GetCounterAvailability_Params, 40) {
        let device = state().contexts[&(params.ctx as usize)].device;
        if PROFILERS.lock().unwrap().values().any(|other| other.device == device) {
            return CUptiResult::CUPTI_ERROR_HARDWARE_BUSY;
        }
        if !params.pCounterAvailabilityImage.is_null() {
            slice::from_raw_parts_mut(params.pCounterAvailabilityImage, params.counterAvailabilityImageSize).copy_from_slice(&AVAILABILITY);
        }
        params.counterAvailabilityImageSize = AVAILABILITY.len();
    }

    fn cuptiProfilerHostInitialize(params: CUpti_Profiler_Host_Initialize_Params, 48) {
        assert!(CStr::from_ptr(params.pChipName) == c"TEST100" && params.pCounterAvailabilityImage.cast::<[u8; 24]>().read() == AVAILABILITY);
        params.pHostObject = Box::into_raw(Box::<Vec<usize>>::default()).cast();
    }
    fn cuptiProfilerHostDeinitialize(params: CUpti_Profiler_Host_Deinitialize_Params, 24) { drop(Box::from_raw(host(params.pHostObject))) }
    fn cuptiProfilerHostConfigAddMetrics(params: CUpti_Profiler_Host_ConfigAddMetrics_Params, 40) {
        let Some(added) = metrics(params.ppMetricNames, params.numMetrics) else { return CUptiResult::CUPTI_ERROR_INVALID_PARAMETER };
        host(params.pHostObject).extend(added);
    }
    fn cuptiProfilerHostGetConfigImageSize(params: CUpti_Profiler_Host_GetConfigImageSize_Params, 32) { params.configImageSize = 8 }
    fn cuptiProfilerHostGetConfigImage(params: CUpti_Profiler_Host_GetConfigImage_Params, 40) {
        assert_eq!(params.configImageSize, 8);
        let in_l2 = host(params.pHostObject).iter().filter(|&&metric| metric < 6).count();
        params.pConfigImage.cast::<usize>().write(in_l2.div_ceil(4).max(1));
    }
    fn cuptiProfilerHostGetNumOfPasses(params: CUpti_Profiler_Host_GetNumOfPasses_Params, 40) { params.numOfPasses = params.pConfigImage.cast::<usize>().read() }
    fn cuptiProfilerHostEvaluateToGpuValues(params: CUpti_Profiler_Host_EvaluateToGpuValues_Params, 72) {
        let image = image(params.pCounterDataImage, params.counterDataImageSize);
        let bytes = image.ranges[..image.count][params.rangeIndex].1.map(|bytes| bytes as f64);
        for (index, metric) in metrics(params.ppMetricNames, params.numMetrics).unwrap().into_iter().enumerate() {
            assert!(host(params.pHostObject).contains(&metric));
            params.pMetricValues.add(index).write(match metric {
                0..4 => bytes[metric] / 32.0,
                6 | 7 => bytes[metric - 4],
                8 => (bytes[0] + bytes[2]) / 128.0,
                _ => 1000.0,
            });
        }
    }

    fn cuptiRangeProfilerEnable(params: CUpti_RangeProfiler_Enable_Params, 32) {
        let profiler = Profiler { device: state().contexts[&(params.ctx as usize)].device, ..Profiler::default() };
        assert!(PROFILERS.lock().unwrap().insert(params.ctx as usize, profiler).is_none());
        params.pRangeProfilerObject = params.ctx.cast();
        with_profiler(params.pRangeProfilerObject, |_| ());
    }
    fn cuptiRangeProfilerDisable(params: CUpti_RangeProfiler_Disable_Params, 24) {
        with_profiler(params.pRangeProfilerObject, |_| ());
        PROFILERS.lock().unwrap().remove(&(params.pRangeProfilerObject as usize));
    }
    fn cuptiRangeProfilerGetCounterDataSize(params: CUpti_RangeProfiler_GetCounterDataSize_Params, 64) {
        assert!(metrics(params.pMetricNames, params.numMetrics).is_some() && params.maxNumRangeTreeNodes as usize >= params.maxNumOfRanges);
        params.counterDataSize = size_of::<Image>();
    }
    fn cuptiRangeProfilerCounterDataImageInitialize(params: CUpti_RangeProfiler_CounterDataImage_Initialize_Params, 40) {
        ptr::write_bytes(params.pCounterData, 0, params.counterDataSize);
        image(params.pCounterData, params.counterDataSize).is_initialized = true;
    }
    fn cuptiRangeProfilerSetConfig(params: CUpti_RangeProfiler_SetConfig_Params, 90) {
        assert!(params.range == CUpti_ProfilerRange::CUPTI_UserRange && params.replayMode == CUpti_ProfilerReplayMode::CUPTI_UserReplay);
        assert_eq!((params.numNestingLevels, params.minNestingLevel, params.targetNestingLevel, params.passIndex), (1, 1, 1, 0));
        assert_eq!(params.pConfig.cast::<usize>().read(), 1, "the kernels would have to run again");
        assert!(image(params.pCounterDataImage, params.counterDataImageSize).is_initialized);
        with_profiler(params.pRangeProfilerObject, |profiler| {
            assert!(!profiler.is_started);
            profiler.config = Some((params.pCounterDataImage as usize, params.maxRangesPerPass));
        });
    }
    fn cuptiRangeProfilerStart(params: CUpti_RangeProfiler_Start_Params, 24) {
        with_profiler(params.pRangeProfilerObject, |profiler| {
            assert!(profiler.config.is_some() && !profiler.is_started);
            profiler.is_started = true;
        });
    }
    fn cuptiRangeProfilerPushRange(params: CUpti_RangeProfiler_PushRange_Params, 32) {
        let name = CStr::from_ptr(params.pRangeName).to_owned();
        with_profiler(params.pRangeProfilerObject, |profiler| {
            assert!(profiler.is_started && !profiler.is_in_range && profiler.ranges.iter().all(|range| range.0 != name));
            profiler.is_in_range = true;
            profiler.ranges.push((name, [0; 4]));
        });
    }
    fn cuptiRangeProfilerPopRange(params: CUpti_RangeProfiler_PopRange_Params, 24) {
        with_profiler(params.pRangeProfilerObject, |profiler| assert!(std::mem::take(&mut profiler.is_in_range)));
    }
    fn cuptiRangeProfilerStop(params: CUpti_RangeProfiler_Stop_Params, 41) {
        with_profiler(params.pRangeProfilerObject, |profiler| assert!(std::mem::take(&mut profiler.is_started) && !profiler.is_in_range));
        params.isAllPassSubmitted = 1;
    }
    fn cuptiRangeProfilerDecodeData(params: CUpti_RangeProfiler_DecodeData_Params, 32) {
        params.numOfRangeDropped = with_profiler(params.pRangeProfilerObject, |profiler| {
            assert!(!profiler.is_started);
            let ((start, max_ranges), all) = (profiler.config.take().unwrap(), profiler.ranges.len());
            let image = image(start as _, size_of::<Image>());
            // CUPTI does not guarantee the order of ranges, so they are reversed.
            for (name, traffic) in profiler.ranges.drain(..).take(max_ranges).rev() {
                image.ranges[image.count].0[..name.count_bytes()].copy_from_slice(name.to_bytes());
                image.ranges[image.count].1 = traffic;
                image.count += 1;
            }
            all.saturating_sub(max_ranges)
        });
    }
    fn cuptiRangeProfilerGetCounterDataInfo(params: CUpti_RangeProfiler_GetCounterDataInfo_Params, 40) {
        params.numTotalRanges = image(params.pCounterDataImage, params.counterDataImageSize).count;
    }
    fn cuptiRangeProfilerCounterDataGetRangeInfo(params: CUpti_RangeProfiler_CounterData_GetRangeInfo_Params, 56) {
        params.rangeName = image(params.pCounterDataImage, params.counterDataImageSize).ranges[params.rangeIndex].0.as_ptr().cast();
    }
}
