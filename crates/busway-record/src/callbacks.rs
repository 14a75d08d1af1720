//! Receives CUPTI's API callbacks, and passes each driver call to the modules that record it.

use std::{
    cell::Cell,
    ffi::c_void,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use busway_cuda::cupti::{CUpti_CallbackDomain, CUpti_CallbackId};
use busway_host::{fork, hook_guard};

use crate::{
    calls, contents, context_changes, counters, driver_call::DriverCall, find_cupti::CUPTI, log,
    migrations,
};

pub const DRIVER: CUpti_CallbackDomain = CUpti_CallbackDomain::CUPTI_CB_DOMAIN_DRIVER_API;

/// Whether callbacks may arrive for functions that only `--counters` needs.
pub static HAS_COUNTER_CALLBACKS: AtomicBool = AtomicBool::new(false);

pub unsafe extern "C" fn on_event(
    _: *mut c_void,
    domain: CUpti_CallbackDomain,
    _: CUpti_CallbackId,
    data: *const c_void,
) {
    run_untraced(|| match CUPTI.get() {
        _ if fork::is_child() => {}
        // SAFETY: in the driver API's domain, CUPTI passes a `CUpti_CallbackData`.
        _ if domain == DRIVER => _ = unsafe { DriverCall::new(&*data.cast()) }.inspect(on_call),
        Some(api) => migrations::enable(api),
        None => {}
    });
}

fn on_call(call: &DriverCall<'_>) {
    let changes_context = context_changes::is_wanted(call.function);
    if changes_context {
        context_changes::on_call(call);
    }
    // The counters run first on entry and last on exit, so that their time is not part of the
    // call's.
    if call.is_entering() {
        counters::on_call(call);
    }
    let may_be_unwanted = changes_context || HAS_COUNTER_CALLBACKS.load(Relaxed);
    if log::is_open() && (!may_be_unwanted || calls::is_wanted(call.function)) {
        calls::on_call(call);
        contents::on_call(call);
    }
    if !call.is_entering() {
        counters::on_call(call);
    }
}

/// Runs `work` so that its own CUDA calls are not recorded as the program's. A nested call does
/// nothing, which is how the callbacks for those calls are skipped.
pub fn run_untraced(work: impl FnOnce()) {
    thread_local! {
        static IS_IN_RECORDER: Cell<bool> = const { Cell::new(false) };
    }
    if !IS_IN_RECORDER.replace(true) {
        hook_guard(work);
        IS_IN_RECORDER.set(false);
    }
}
