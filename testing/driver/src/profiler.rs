//! CUPTI's range profiler, for ranges that the caller marks, on a chip like Ada.
//!
//! It aborts on any use that NVIDIA's headers and guide do not allow. Where they leave room it takes
//! the worst: each call that reaches the GPU waits for the whole context, and cannot be made during a capture.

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

/// The first six are counted by L2, which takes four in a pass.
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
    /// The image's address, and the most ranges.
    config: Option<(usize, usize)>,
    is_started: bool,
    is_in_range: bool,
    ranges: Vec<(CString, Traffic)>,
}

/// By context, whose handle is the profiler's too.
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
                        (arguments[9].0 as *const [*const u64; 3]).read().map(|it| *it);
                    for (address, way) in [(from, 0), (to, 1)] {
                        traffic[2 * usize::from(address & DEVICE_BIT != 0) + way] = 4 * words;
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

fn on_gpu<T>(
    object: *mut CUpti_RangeProfiler_Object,
    action: impl FnOnce(&mut Profiler) -> T,
) -> T {
    assert_eq!(context_stack::current(), Ok(object as usize), "its context is not current");
    assert!(!state().is_any_capturing(), "the profiler was used during a capture");
    context_stack::synchronize(object as usize);
    action(PROFILERS.lock().unwrap().get_mut(&(object as usize)).expect("it is not enabled"))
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

/// A host object is its metrics, and a config image their passes.
unsafe fn host<'a>(object: *mut CUpti_Profiler_Host_Object) -> &'a mut Vec<usize> {
    // SAFETY: the caller passes what `cuptiProfilerHostInitialize` gave.
    unsafe { &mut *object.cast() }
}

/// Each function has the size that NVIDIA's header gives its struct.
macro_rules! profiler_exports {
    ($(fn $name:ident($it:ident: $type:ty, $size:literal) $body:block)*) => {
        $(
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name($it: &mut $type) -> CUptiResult {
                assert!($it.structSize == $size && $it.pPriv.is_null(), stringify!($name));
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
    fn cuptiProfilerInitialize(it: CUpti_Profiler_Initialize_Params, 16) { IS_INITIALIZED.store(true, SeqCst) }
    fn cuptiDeviceGetChipName(it: CUpti_Device_GetChipName_Params, 32) { it.pChipName = c"TEST100".as_ptr() }
    fn cuptiProfilerGetCounterAvailability(it: CUpti_Profiler_GetCounterAvailability_Params, 40) {
        let device = state().contexts[&(it.ctx as usize)].device;
        if PROFILERS.lock().unwrap().values().any(|other| other.device == device) {
            return CUptiResult::CUPTI_ERROR_HARDWARE_BUSY;
        }
        if !it.pCounterAvailabilityImage.is_null() {
            slice::from_raw_parts_mut(it.pCounterAvailabilityImage, it.counterAvailabilityImageSize).copy_from_slice(&AVAILABILITY);
        }
        it.counterAvailabilityImageSize = AVAILABILITY.len();
    }

    fn cuptiProfilerHostInitialize(it: CUpti_Profiler_Host_Initialize_Params, 48) {
        assert!(CStr::from_ptr(it.pChipName) == c"TEST100" && it.pCounterAvailabilityImage.cast::<[u8; 24]>().read() == AVAILABILITY);
        it.pHostObject = Box::into_raw(Box::<Vec<usize>>::default()).cast();
    }
    fn cuptiProfilerHostDeinitialize(it: CUpti_Profiler_Host_Deinitialize_Params, 24) { drop(Box::from_raw(host(it.pHostObject))) }
    fn cuptiProfilerHostConfigAddMetrics(it: CUpti_Profiler_Host_ConfigAddMetrics_Params, 40) {
        let Some(added) = metrics(it.ppMetricNames, it.numMetrics) else { return CUptiResult::CUPTI_ERROR_INVALID_PARAMETER };
        host(it.pHostObject).extend(added);
    }
    fn cuptiProfilerHostGetConfigImageSize(it: CUpti_Profiler_Host_GetConfigImageSize_Params, 32) { it.configImageSize = 8 }
    fn cuptiProfilerHostGetConfigImage(it: CUpti_Profiler_Host_GetConfigImage_Params, 40) {
        assert_eq!(it.configImageSize, 8);
        let in_l2 = host(it.pHostObject).iter().filter(|&&metric| metric < 6).count();
        it.pConfigImage.cast::<usize>().write(in_l2.div_ceil(4).max(1));
    }
    fn cuptiProfilerHostGetNumOfPasses(it: CUpti_Profiler_Host_GetNumOfPasses_Params, 40) { it.numOfPasses = it.pConfigImage.cast::<usize>().read() }
    fn cuptiProfilerHostEvaluateToGpuValues(it: CUpti_Profiler_Host_EvaluateToGpuValues_Params, 72) {
        let image = image(it.pCounterDataImage, it.counterDataImageSize);
        let bytes = image.ranges[..image.count][it.rangeIndex].1.map(|bytes| bytes as f64);
        for (place, metric) in metrics(it.ppMetricNames, it.numMetrics).unwrap().into_iter().enumerate() {
            assert!(host(it.pHostObject).contains(&metric));
            it.pMetricValues.add(place).write(match metric {
                0..4 => bytes[metric] / 32.0,
                6 | 7 => bytes[metric - 4],
                8 => (bytes[0] + bytes[2]) / 128.0,
                _ => 1000.0,
            });
        }
    }

    fn cuptiRangeProfilerEnable(it: CUpti_RangeProfiler_Enable_Params, 32) {
        let profiler = Profiler { device: state().contexts[&(it.ctx as usize)].device, ..Profiler::default() };
        assert!(PROFILERS.lock().unwrap().insert(it.ctx as usize, profiler).is_none());
        it.pRangeProfilerObject = it.ctx.cast();
        on_gpu(it.pRangeProfilerObject, |_| ());
    }
    fn cuptiRangeProfilerDisable(it: CUpti_RangeProfiler_Disable_Params, 24) {
        on_gpu(it.pRangeProfilerObject, |_| ());
        PROFILERS.lock().unwrap().remove(&(it.pRangeProfilerObject as usize));
    }
    fn cuptiRangeProfilerGetCounterDataSize(it: CUpti_RangeProfiler_GetCounterDataSize_Params, 64) {
        assert!(metrics(it.pMetricNames, it.numMetrics).is_some() && it.maxNumRangeTreeNodes as usize >= it.maxNumOfRanges);
        it.counterDataSize = size_of::<Image>();
    }
    fn cuptiRangeProfilerCounterDataImageInitialize(it: CUpti_RangeProfiler_CounterDataImage_Initialize_Params, 40) {
        ptr::write_bytes(it.pCounterData, 0, it.counterDataSize);
        image(it.pCounterData, it.counterDataSize).is_initialized = true;
    }
    fn cuptiRangeProfilerSetConfig(it: CUpti_RangeProfiler_SetConfig_Params, 90) {
        assert!(it.range == CUpti_ProfilerRange::CUPTI_UserRange && it.replayMode == CUpti_ProfilerReplayMode::CUPTI_UserReplay);
        assert_eq!((it.numNestingLevels, it.minNestingLevel, it.targetNestingLevel, it.passIndex), (1, 1, 1, 0));
        assert_eq!(it.pConfig.cast::<usize>().read(), 1, "the kernels would have to run again");
        assert!(image(it.pCounterDataImage, it.counterDataImageSize).is_initialized);
        on_gpu(it.pRangeProfilerObject, |profiler| {
            assert!(!profiler.is_started);
            profiler.config = Some((it.pCounterDataImage as usize, it.maxRangesPerPass));
        });
    }
    fn cuptiRangeProfilerStart(it: CUpti_RangeProfiler_Start_Params, 24) {
        on_gpu(it.pRangeProfilerObject, |profiler| {
            assert!(profiler.config.is_some() && !profiler.is_started);
            profiler.is_started = true;
        });
    }
    fn cuptiRangeProfilerPushRange(it: CUpti_RangeProfiler_PushRange_Params, 32) {
        let name = CStr::from_ptr(it.pRangeName).to_owned();
        on_gpu(it.pRangeProfilerObject, |profiler| {
            assert!(profiler.is_started && !profiler.is_in_range && profiler.ranges.iter().all(|range| range.0 != name));
            profiler.is_in_range = true;
            profiler.ranges.push((name, [0; 4]));
        });
    }
    fn cuptiRangeProfilerPopRange(it: CUpti_RangeProfiler_PopRange_Params, 24) {
        on_gpu(it.pRangeProfilerObject, |profiler| assert!(std::mem::take(&mut profiler.is_in_range)));
    }
    fn cuptiRangeProfilerStop(it: CUpti_RangeProfiler_Stop_Params, 41) {
        on_gpu(it.pRangeProfilerObject, |profiler| assert!(std::mem::take(&mut profiler.is_started) && !profiler.is_in_range));
        it.isAllPassSubmitted = 1;
    }
    fn cuptiRangeProfilerDecodeData(it: CUpti_RangeProfiler_DecodeData_Params, 32) {
        it.numOfRangeDropped = on_gpu(it.pRangeProfilerObject, |profiler| {
            assert!(!profiler.is_started);
            let ((start, most), all) = (profiler.config.take().unwrap(), profiler.ranges.len());
            let image = image(start as _, size_of::<Image>());
            // Nothing promises their order.
            for (name, traffic) in profiler.ranges.drain(..).take(most).rev() {
                image.ranges[image.count].0[..name.count_bytes()].copy_from_slice(name.to_bytes());
                image.ranges[image.count].1 = traffic;
                image.count += 1;
            }
            all.saturating_sub(most)
        });
    }
    fn cuptiRangeProfilerGetCounterDataInfo(it: CUpti_RangeProfiler_GetCounterDataInfo_Params, 40) {
        it.numTotalRanges = image(it.pCounterDataImage, it.counterDataImageSize).count;
    }
    fn cuptiRangeProfilerCounterDataGetRangeInfo(it: CUpti_RangeProfiler_CounterData_GetRangeInfo_Params, 56) {
        it.rangeName = image(it.pCounterDataImage, it.counterDataImageSize).ranges[it.rangeIndex].0.as_ptr().cast();
    }
}
