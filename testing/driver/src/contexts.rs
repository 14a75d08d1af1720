//! The functions for initialisation, devices and contexts.

use std::{
    collections::BTreeSet,
    ffi::{CString, c_char, c_int, c_uint},
};

use busway_cuda::sys::*;

use crate::{
    abi::{CuResult, Handle, INVALID_VALUE, write_out},
    allocation::DEVICE_MEMORY,
    context_stack::{STACK, current, current_device, synchronize, with_context},
    cupti, process,
    settings::setting,
    state::{Context, state},
};

fn gpus() -> c_int {
    setting("GPUS").unwrap_or(1) as c_int
}

fn primary(device: CUdevice) -> Handle {
    100 + device as Handle
}

/// Frees everything that the context owns. Its handle may be reused, with a new ID.
fn clear(context: Handle) -> CuResult {
    synchronize(context);
    let mut state = state();
    state.streams.retain(|_, stream| stream.context != context);
    state.events.retain(|_, event| event.context != context);
    state.allocations.retain(|_, allocation| allocation.context != context);
    let id = state.new_handle() as u64;
    state.contexts.entry(context).and_modify(|context| context.id = id);
    Ok(())
}

fn destroy(context: Handle) -> CuResult {
    clear(context)?;
    STACK.with_borrow_mut(|stack| stack.pop_if(|top| *top == context));
    state().contexts.remove(&context).map(drop).ok_or(CUresult::CUDA_ERROR_INVALID_CONTEXT)
}

unsafe fn write_text(out: *mut c_char, len: c_int, text: String) -> CuResult {
    let text = CString::new(text).unwrap();
    assert!(text.count_bytes() < len as usize);
    // SAFETY: the text fits.
    unsafe { libc::strcpy(out, text.as_ptr()) };
    Ok(())
}

exports! {
    fn cuInit(_flags: c_uint) {
        if gpus() == 0 {
            return Err(CUresult::CUDA_ERROR_NO_DEVICE);
        }
        if process::initialize() {
            cupti::inject();
        }
        Ok(())
    }
    fn cuDeviceGetCount(out: *mut c_int) { write_out(out, gpus()) }
    fn cuDeviceGet(out: *mut CUdevice, ordinal: c_int) {
        if (0..gpus()).contains(&ordinal) { write_out(out, ordinal) } else { Err(CUresult::CUDA_ERROR_INVALID_DEVICE) }
    }
    fn cuDeviceGetName(out: *mut c_char, len: c_int, _device: CUdevice) { write_text(out, len, "test driver".into()) }
    fn cuDeviceGetPCIBusId(out: *mut c_char, len: c_int, device: CUdevice) {
        write_text(out, len, format!("FFFF:{device:02X}:00.0"))
    }
    fn cuDeviceGetAttribute(out: *mut c_int, attribute: CUdevice_attribute, _device: CUdevice) {
        let value = match attribute {
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED => setting("INTEGRATED").unwrap_or(0) as c_int,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => 4,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS => 1,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM => 1,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE => 1_000_000,
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH => 1024,
            _ => 0,
        };
        write_out(out, crate::faults::attribute(attribute).unwrap_or(value))
    }
    fn cuDeviceGetUuid_v2(out: *mut [u8; 16], device: CUdevice) { write_out(out, [0xA0 + device as u8; 16]) }
    fn cuDeviceTotalMem_v2(out: *mut usize, _device: CUdevice) { write_out(out, DEVICE_MEMORY) }
    fn cuDeviceCanAccessPeer(out: *mut c_int, _device: CUdevice, _peer: CUdevice) { write_out(out, 1) }
    fn cuCtxEnablePeerAccess(peer: CUcontext, _flags: c_uint) {
        let is_new = with_context(current()?, |context| context.peers.insert(peer as Handle))?;
        if is_new { Ok(()) } else { Err(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) }
    }
    fn cuCtxDisablePeerAccess(peer: CUcontext) { with_context(current()?, |context| _ = context.peers.remove(&(peer as Handle))) }

    fn cuDevicePrimaryCtxRetain(out: *mut CUcontext, device: CUdevice) {
        let mut state = state();
        let id = state.new_handle() as u64;
        state.contexts.entry(primary(device)).or_insert(Context { device, id, flags: 0, retains: 0, peers: BTreeSet::new() }).retains += 1;
        write_out(out, primary(device) as CUcontext)
    }
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) {
        let is_last = with_context(primary(device), |context| {
            context.retains -= 1;
            context.retains == 0
        })?;
        if is_last { destroy(primary(device)) } else { Ok(()) }
    }
    fn cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, is_active: *mut c_int) {
        write_out(flags, 0).and(write_out(is_active, state().contexts.contains_key(&primary(device)).into()))
    }
    fn cuDevicePrimaryCtxReset_v2(device: CUdevice) { clear(primary(device)) }
    fn cuCtxCreate_v2(out: *mut CUcontext, flags: c_uint, device: CUdevice) {
        let mut state = state();
        let handle = (200..).find(|handle| !state.contexts.contains_key(handle)).unwrap();
        let id = state.new_handle() as u64;
        state.contexts.insert(handle, Context { device, id, flags, retains: 1, peers: BTreeSet::new() });
        STACK.with_borrow_mut(|stack| stack.push(handle));
        write_out(out, handle as CUcontext)
    }
    fn cuCtxDestroy_v2(context: CUcontext) { destroy(context as Handle) }

    fn cuCtxGetCurrent(out: *mut CUcontext) {
        write_out(out, STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0)) as CUcontext)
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
        write_out(out, STACK.with_borrow_mut(Vec::pop).ok_or(INVALID_VALUE)? as CUcontext)
    }
    fn cuCtxGetDevice(out: *mut CUdevice) { write_out(out, current_device()?) }
    fn cuCtxGetFlags(out: *mut c_uint) { write_out(out, with_context(current()?, |context| context.flags)?) }
    fn cuCtxGetId(context: CUcontext, out: *mut u64) { write_out(out, with_context(context as Handle, |context| context.id)?) }
    fn cuCtxSynchronize() { current().map(synchronize) }

    // A green context is only a flag on its streams.
    fn cuDeviceGetDevResource(_device: CUdevice, _out: *mut CUdevResource, _type: CUdevResourceType) { Ok(()) }
    fn cuDevResourceGenerateDesc(_out: *mut CUdevResourceDesc, _resources: *mut CUdevResource, _count: c_uint) { Ok(()) }
    fn cuGreenCtxCreate(out: *mut CUgreenCtx, _description: CUdevResourceDesc, _device: CUdevice, _flags: c_uint) {
        write_out(out, state().new_handle() as CUgreenCtx)
    }
}
