//! Calls CUPTI's subscriber, and makes the activity records of kernels and copies once they have
//! run.

use std::{
    cell::Cell,
    collections::BTreeSet,
    env,
    ffi::{CStr, CString, c_void},
    mem, ptr,
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use busway_cuda::{
    cupti::{CUpti_ActivityKind as Kind, *},
    sys::{CUresult, CUstream},
};

use crate::{context_stack, process, profiler, stream_thread::Work};

#[derive(Clone, Copy, PartialEq)]
pub enum MemoryKind {
    // The values are those of `CUpti_ActivityMemoryKind`.
    Pageable = 1,
    Pinned,
    Device,
}

/// An activity record. Every kind takes the same space in a buffer.
#[repr(C)]
#[derive(Clone, Copy)]
pub union Record {
    kernel: CUpti_ActivityKernel10,
    copy: CUpti_ActivityMemcpy6,
}

// SAFETY: its only pointer is to a static name.
unsafe impl Send for Record {}
// SAFETY: as above.
unsafe impl Sync for Record {}

#[derive(Default)]
pub struct Cupti {
    pub subscriber: CUpti_CallbackFunc,
    pub functions: BTreeSet<&'static CStr>,
    pub kinds: BTreeSet<u32>,
    pub clock: CUpti_TimestampCallbackFunc,
    pub buffers: (CUpti_BuffersCallbackRequestFunc, CUpti_BuffersCallbackCompleteFunc),
    pub finished: Vec<Record>,
}

static CUPTI: LazyLock<Mutex<Cupti>> = LazyLock::new(Mutex::default);
/// This stays zero until a profiler subscribes, so that other tests take no lock.
pub static LAST_CORRELATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static CORRELATION: Cell<u32> = const { Cell::new(0) };
}

pub fn with<T>(action: impl FnOnce(&mut Cupti) -> T) -> T {
    action(&mut CUPTI.lock().unwrap())
}

pub fn inject() {
    let Ok(path) = env::var("CUDA_INJECTION64_PATH") else { return };
    // SAFETY: the names are C strings, and this is the function's type.
    unsafe {
        let library = libc::dlopen(CString::new(path).unwrap().as_ptr(), libc::RTLD_NOW);
        let initialize = libc::dlsym(library, c"InitializeInjection".as_ptr());
        assert!(!library.is_null() && !initialize.is_null());
        mem::transmute::<*mut c_void, extern "C" fn() -> i32>(initialize)();
    }
}

/// Returns an argument's bits and its size.
pub fn raw_argument<T>(argument: &T) -> (u64, usize) {
    let mut word = 0u64;
    // SAFETY: no more is copied than either side holds.
    unsafe {
        ptr::copy(
            ptr::from_ref(argument).cast::<u8>(),
            (&raw mut word).cast(),
            size_of::<T>().min(8),
        )
    };
    (word, size_of::<T>())
}

/// Lays the arguments out as a C struct.
fn pack_params(arguments: &[(u64, usize)]) -> Vec<u64> {
    let (mut words, mut offset) = (vec![0; arguments.len()], 0usize);
    for &(argument, size) in arguments {
        offset = offset.next_multiple_of(size);
        words[offset / 8] |= argument << (offset % 8 * 8);
        offset += size;
    }
    words
}

/// Runs a call between its entry and exit callbacks. `name` must be null-terminated.
pub fn traced(
    name: &'static str,
    arguments: &[(u64, usize)],
    call: impl FnOnce() -> CUresult,
) -> CUresult {
    if LAST_CORRELATION.load(SeqCst) == 0 || process::is_forked_child() {
        return call();
    }
    let name = CStr::from_bytes_with_nul(name.as_bytes()).unwrap();
    // A callback may make calls of its own.
    let outer = CORRELATION.replace(LAST_CORRELATION.fetch_add(1, SeqCst));
    let launch = profiler::Launch::of(name, arguments);
    let arguments = pack_params(arguments);
    let (mut result, mut correlation_data) = (CUresult::CUDA_SUCCESS, 0);
    let data = CUpti_CallbackData {
        functionName: name.as_ptr(),
        functionParams: arguments.as_ptr().cast(),
        functionReturnValue: (&raw mut result).cast(),
        symbolName: launch.as_ref().map_or(ptr::null(), |launch| launch.name.as_ptr()),
        correlationData: &mut correlation_data,
        correlationId: CORRELATION.get(),
        ..Default::default()
    };
    let call_subscriber = |site| {
        let data = CUpti_CallbackData { callbackSite: site, ..data };
        if let Some(callback) =
            with(|cupti| cupti.subscriber.filter(|_| cupti.functions.contains(name)))
        {
            let domain = CUpti_CallbackDomain::CUPTI_CB_DOMAIN_DRIVER_API;
            // SAFETY: the data is what this domain's callbacks take.
            unsafe { callback(ptr::null_mut(), domain, 0, (&raw const data).cast()) };
        }
    };
    call_subscriber(CUpti_ApiCallbackSite::CUPTI_API_ENTER);
    // SAFETY: the pointer is to a local.
    unsafe { data.functionReturnValue.cast::<CUresult>().write(call()) };
    launch.filter(|_| result == CUresult::CUDA_SUCCESS).inspect(profiler::count);
    call_subscriber(CUpti_ApiCallbackSite::CUPTI_API_EXIT);
    CORRELATION.set(outer);
    result
}

/// Wraps `work` so that it leaves an activity record. `describe` gets the start, the end, and the
/// device, stream and correlation IDs.
fn timed(
    kind: Kind,
    stream: CUstream,
    work: Work,
    describe: impl Fn(u64, u64, [u32; 3]) -> Record + Send + Sync + 'static,
) -> Work {
    let clock = (LAST_CORRELATION.load(SeqCst) > 0)
        .then(|| with(|cupti| cupti.clock.filter(|_| cupti.kinds.contains(&kind.0))));
    let Some(clock) = clock.flatten() else { return work };
    let ids =
        [context_stack::current_device().unwrap_or(0) as u32, stream as u32, CORRELATION.get()];
    Arc::new(move || {
        // SAFETY: the callback takes no arguments.
        let [start, end] = unsafe { [clock(), (work(), clock()).1] };
        with(|cupti| cupti.finished.push(describe(start, end, ids)));
    })
}

pub fn copy([to, from]: [MemoryKind; 2], len: usize, stream: CUstream, work: Work) -> Work {
    let kind = Kind::CUPTI_ACTIVITY_KIND_MEMCPY;
    let copyKind = [[9, 2], [1, 8]][usize::from(to == MemoryKind::Device)]
        [usize::from(from == MemoryKind::Device)];
    timed(kind, stream, work, move |start, end, [deviceId, streamId, correlationId]| Record {
        copy: CUpti_ActivityMemcpy6 {
            kind,
            copyKind,
            srcKind: from as u8,
            dstKind: to as u8,
            bytes: len as u64,
            start,
            end,
            deviceId,
            streamId,
            correlationId,
            ..Default::default()
        },
    })
}

pub fn kernel(name: &'static CStr, stream: CUstream, work: Work) -> Work {
    let kind = Kind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    timed(kind, stream, work, move |start, end, [deviceId, streamId, correlationId]| Record {
        kernel: CUpti_ActivityKernel10 {
            kind,
            name: name.as_ptr(),
            start,
            end,
            deviceId,
            streamId,
            correlationId,
            ..Default::default()
        },
    })
}
