//! Hooks for the driver's linear copies: `cuMemcpy`, `cuMemcpyHtoD`, `cuMemcpyDtoH` and their variants.

use busway::{Direction, Waiting};
use busway_cuda::{
    copies::{CopyKind, CopyStream, LinearCopy},
    sys::CUresult,
};

use crate::{
    blocking,
    takeover::{self, Request},
};

/// The callback of `copy_functions!`. Each hook that it defines calls its module's `intercept`.
macro_rules! copy_hooks {
    ($(fn $name:ident $arguments:tt $copy:block)*) => {
        driver_hooks! { $(fn $name $arguments [driver] { intercept($copy, driver) })* }
    };
}
pub(super) use copy_hooks;

#[inline]
pub fn waiting_for(stream: CopyStream) -> Waiting {
    if stream.is_async { blocking::waiting(Waiting::AsDriver) } else { Waiting::Allowed }
}

#[inline]
fn intercept(copy: LinearCopy, driver: impl FnOnce() -> CUresult) -> CUresult {
    let LinearCopy { to, from, len, kind, stream } = copy;
    let direction = match kind {
        CopyKind::HostToDevice => Some(Direction::Upload),
        CopyKind::DeviceToHost => Some(Direction::Download),
        CopyKind::Inferred => None,
    };
    let waiting = waiting_for(stream);
    // SAFETY: the program keeps its stream alive while the hook runs, and we keep it no longer.
    let stream = unsafe { stream.handle() };
    // SAFETY: only the hooks below call this, with the program's arguments.
    let outcome =
        unsafe { takeover::single(Request { to, from, len, direction, stream, waiting }) };
    takeover::finish(outcome, len, stream, driver)
}

busway_cuda::copy_functions!(linear, copy_hooks);
