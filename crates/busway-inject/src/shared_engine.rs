//! Offers this library's engines to busway's Python module, which would otherwise start its own.

use std::{ffi::c_void, ptr};

use busway::{
    Bypass, Workers,
    shared::{Interface, RawBatch, RawCopy, RawLoop, StagedCopy},
};
use busway_cuda::{Context, Device};
use busway_host::hook_guard;

use crate::{engines, stats, takeover};

#[cfg_attr(busway_preload, unsafe(export_name = "busway_engine_v1"))]
static INTERFACE: Interface = Interface { stage, stage_batch, pool, for_each };

unsafe extern "C" fn stage(copy: &RawCopy) -> bool {
    // SAFETY: the module guarantees the ranges.
    takeover::attempt(|| unsafe { takeover::copy(copy.transfer(), false) }).is_ok()
}

unsafe extern "C" fn stage_batch(batch: &RawBatch) -> bool {
    let stage = || {
        let context = Context::current()?.ok_or(Bypass::OtherContext)?;
        // SAFETY: the module guarantees the batch.
        let time = unsafe { engines::for_context(context)?.stage_for_module(batch) }?;
        stats::current().staged(batch.direction()).add_timed(batch.len(), time);
        Ok(())
    };
    takeover::IS_IN_BATCH.set(true);
    let is_staged = takeover::attempt(stage).is_ok();
    takeover::IS_IN_BATCH.set(false);
    is_staged
}

extern "C" fn pool(gpu: usize) -> *const c_void {
    let workers = hook_guard(|| Device::get(gpu).ok().map(Workers::near)).flatten();
    workers.map_or(ptr::null(), ptr::from_ref).cast()
}

unsafe extern "C" fn for_each(pool: *const c_void, iterations: &RawLoop) -> bool {
    // SAFETY: the module passes what `pool` gave it, and a pool is never freed.
    hook_guard(|| iterations.run_on(unsafe { &*pool.cast::<Workers>() })).is_some()
}
