//! Start-up, devices and contexts.

use std::{
    cell::RefCell,
    env,
    ffi::{CString, c_char, c_int, c_uint},
    process,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst},
};

use busway_cuda::sys::*;

use crate::{
    INVALID_VALUE, Outcome, give,
    state::{Handle, state},
    timeline::Done,
};

pub struct Context {
    pub device: CUdevice,
    id: u64,
    flags: c_uint,
    retains: usize,
}

static STARTED_IN: AtomicU32 = AtomicU32::new(0);
static HAS_EXITED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

pub fn check_alive(function: &str) -> Outcome {
    let started_in = STARTED_IN.load(SeqCst);
    let needs_no_start = function.starts_with("cuGet") || (function == "cuInit" && started_in == 0);
    match () {
        () if HAS_EXITED.load(SeqCst) => Err(CUresult::CUDA_ERROR_DEINITIALIZED),
        () if needs_no_start || started_in == process::id() => Ok(()),
        () => Err(CUresult::CUDA_ERROR_NOT_INITIALIZED),
    }
}

pub fn current() -> Outcome<Handle> {
    let handle = STACK.with_borrow(|stack| stack.last().copied());
    handle
        .filter(|handle| state().contexts.contains_key(handle))
        .ok_or(CUresult::CUDA_ERROR_INVALID_CONTEXT)
}

fn with_context<T>(handle: Handle, read: impl FnOnce(&mut Context) -> T) -> Outcome<T> {
    state().contexts.get_mut(&handle).map(read).ok_or(CUresult::CUDA_ERROR_INVALID_CONTEXT)
}

pub fn current_device() -> Outcome<CUdevice> {
    with_context(current()?, |context| context.device)
}

fn gpus() -> c_int {
    env::var("TEST_DRIVER_GPUS").map_or(1, |count| count.parse().unwrap())
}

fn primary(device: CUdevice) -> Handle {
    100 + device as Handle
}

pub fn synchronize(context: Handle) {
    let pending: Vec<Done> = state()
        .streams
        .values()
        .filter(|stream| stream.context == context)
        .map(|stream| stream.last())
        .collect();
    pending.iter().for_each(Done::wait);
}

/// Frees all that the context owns. Its handle may come back, under a new id.
fn clear(context: Handle) -> Outcome {
    synchronize(context);
    let mut state = state();
    state.streams.retain(|_, stream| stream.context != context);
    state.events.retain(|_, event| event.context != context);
    state.allocations.retain(|_, allocation| allocation.context != context);
    let id = state.new_handle() as u64;
    state.contexts.entry(context).and_modify(|context| context.id = id);
    Ok(())
}

fn destroy(context: Handle) -> Outcome {
    clear(context)?;
    STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context));
    state().contexts.remove(&context).map(drop).ok_or(CUresult::CUDA_ERROR_INVALID_CONTEXT)
}

unsafe fn give_text(out: *mut c_char, len: c_int, text: String) -> Outcome {
    let text = CString::new(text).unwrap();
    assert!(text.count_bytes() < len as usize);
    // SAFETY: the text fits.
    unsafe { libc::strcpy(out, text.as_ptr()) };
    Ok(())
}

extern "C" fn at_exit() {
    HAS_EXITED.store(true, SeqCst);
}

exports! {
    fn cuInit(_flags: c_uint) {
        if gpus() == 0 {
            return Err(CUresult::CUDA_ERROR_NO_DEVICE);
        }
        if STARTED_IN.swap(process::id(), SeqCst) == 0 {
            libc::atexit(at_exit);
        }
        Ok(())
    }
    fn cuDeviceGetCount(out: *mut c_int) { give(out, gpus()) }
    fn cuDeviceGet(out: *mut CUdevice, ordinal: c_int) {
        if (0..gpus()).contains(&ordinal) { give(out, ordinal) } else { Err(CUresult::CUDA_ERROR_INVALID_DEVICE) }
    }
    fn cuDeviceGetName(out: *mut c_char, len: c_int, _device: CUdevice) { give_text(out, len, "test driver".into()) }
    fn cuDeviceGetPCIBusId(out: *mut c_char, len: c_int, device: CUdevice) {
        give_text(out, len, format!("FFFF:{device:02X}:00.0"))
    }
    fn cuDeviceGetAttribute(out: *mut c_int, attribute: CUdevice_attribute, _device: CUdevice) {
        let is_integrated = env::var_os("TEST_DRIVER_INTEGRATED").is_some();
        give(out, (attribute == CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED && is_integrated).into())
    }

    fn cuDevicePrimaryCtxRetain(out: *mut CUcontext, device: CUdevice) {
        let mut state = state();
        let id = state.new_handle() as u64;
        state.contexts.entry(primary(device)).or_insert(Context { device, id, flags: 0, retains: 0 }).retains += 1;
        give(out, primary(device) as CUcontext)
    }
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) {
        let is_last = with_context(primary(device), |context| {
            context.retains -= 1;
            context.retains == 0
        })?;
        if is_last { destroy(primary(device)) } else { Ok(()) }
    }
    fn cuDevicePrimaryCtxReset_v2(device: CUdevice) { clear(primary(device)) }
    fn cuCtxCreate_v2(out: *mut CUcontext, flags: c_uint, device: CUdevice) {
        let mut state = state();
        let handle = (200..).find(|handle| !state.contexts.contains_key(handle)).unwrap();
        let id = state.new_handle() as u64;
        state.contexts.insert(handle, Context { device, id, flags, retains: 1 });
        STACK.with_borrow_mut(|stack| stack.push(handle));
        give(out, handle as CUcontext)
    }
    fn cuCtxDestroy_v2(context: CUcontext) { destroy(context as Handle) }

    fn cuCtxGetCurrent(out: *mut CUcontext) {
        give(out, STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0)) as CUcontext)
    }
    fn cuCtxSetCurrent(context: CUcontext) {
        STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((!context.is_null()).then_some(context as Handle));
        });
        Ok(())
    }
    fn cuCtxPushCurrent_v2(context: CUcontext) {
        with_context(context as Handle, |_| STACK.with_borrow_mut(|stack| stack.push(context as Handle)))
    }
    fn cuCtxPopCurrent_v2(out: *mut CUcontext) {
        give(out, STACK.with_borrow_mut(Vec::pop).ok_or(INVALID_VALUE)? as CUcontext)
    }
    fn cuCtxGetDevice(out: *mut CUdevice) { give(out, current_device()?) }
    fn cuCtxGetFlags(out: *mut c_uint) { give(out, with_context(current()?, |context| context.flags)?) }
    fn cuCtxGetId(context: CUcontext, out: *mut u64) { give(out, with_context(context as Handle, |context| context.id)?) }
    fn cuCtxSynchronize() { current().map(synchronize) }

    // A green context is no more than a mark on its streams.
    fn cuDeviceGetDevResource(_device: CUdevice, _out: *mut CUdevResource, _type: CUdevResourceType) { Ok(()) }
    fn cuDevResourceGenerateDesc(_out: *mut CUdevResourceDesc, _resources: *mut CUdevResource, _count: c_uint) { Ok(()) }
    fn cuGreenCtxCreate(out: *mut CUgreenCtx, _description: CUdevResourceDesc, _device: CUdevice, _flags: c_uint) {
        give(out, state().new_handle() as CUgreenCtx)
    }
}
