//! Hooks for 2D and 3D copies.

use busway::{Bypass, strided};
use busway_cuda::{copies::StridedCopy, sys::CUresult};
use busway_tensors::thresholds::MIN_SHORT_COPY_LEN;

use super::copies::{copy_hooks, waiting_for};
use crate::{runs, takeover};

#[inline]
fn intercept(copy: StridedCopy, driver: impl FnOnce() -> CUresult) -> CUresult {
    // SAFETY: only the hooks below call this, with the program's arguments.
    let Some(shape) = (unsafe { copy.shape.read() }) else { return driver() };
    // SAFETY: the program keeps its stream alive while the hook runs, and we keep it no longer.
    let (len, stream) = (strided::len_of(&shape), unsafe { copy.stream.handle() });
    // SAFETY: these are the program's arguments.
    let stage = || unsafe {
        let (waiting, is_in_run) = (waiting_for(copy.stream), runs::continues_with(len));
        let admitted = strided::admit(copy.shape, stream, waiting, is_in_run)?;
        takeover::stage(&takeover::for_program(admitted)?)
    };
    let outcome =
        if len < MIN_SHORT_COPY_LEN { Err(Bypass::Small) } else { takeover::attempt(stage) };
    takeover::finish(outcome, len, stream, driver)
}

busway_cuda::copy_functions!(strided, copy_hooks);
