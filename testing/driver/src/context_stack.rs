//! Each thread's stack of current contexts, and access to a context's state.

use std::cell::RefCell;

use busway_cuda::sys::{CUdevice, CUresult};

use crate::{
    abi::{CuResult, Handle},
    state::{Context, state},
    stream_thread::Completion,
};

thread_local! {
    pub static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

pub fn current() -> CuResult<Handle> {
    let handle = STACK.with_borrow(|stack| stack.last().copied());
    handle
        .filter(|handle| state().contexts.contains_key(handle))
        .ok_or(CUresult::CUDA_ERROR_INVALID_CONTEXT)
}

pub fn with_context<T>(handle: Handle, read: impl FnOnce(&mut Context) -> T) -> CuResult<T> {
    state().contexts.get_mut(&handle).map(read).ok_or(CUresult::CUDA_ERROR_INVALID_CONTEXT)
}

pub fn current_device() -> CuResult<CUdevice> {
    with_context(current()?, |context| context.device)
}

pub fn synchronize(context: Handle) {
    let pending: Vec<Completion> = state()
        .streams
        .values()
        .filter(|stream| stream.context == context)
        .map(|stream| stream.last())
        .collect();
    pending.iter().for_each(Completion::wait);
}
