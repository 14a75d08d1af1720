//! Each thread's stack of current contexts, and access to a context's state.

use std::cell::RefCell;

use busway_cuda::sys::{CUdevice, CUresult};

use crate::{
    abi::{Handle, Outcome},
    state::{Context, state},
    timeline::Done,
};

thread_local! {
    pub static STACK: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

pub fn current() -> Outcome<Handle> {
    let handle = STACK.with_borrow(|stack| stack.last().copied());
    handle
        .filter(|handle| state().contexts.contains_key(handle))
        .ok_or(CUresult::CUDA_ERROR_INVALID_CONTEXT)
}

pub fn with_context<T>(handle: Handle, read: impl FnOnce(&mut Context) -> T) -> Outcome<T> {
    state().contexts.get_mut(&handle).map(read).ok_or(CUresult::CUDA_ERROR_INVALID_CONTEXT)
}

pub fn current_device() -> Outcome<CUdevice> {
    with_context(current()?, |context| context.device)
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
