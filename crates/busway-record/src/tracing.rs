//! Turns CUPTI's activity tracing and API callbacks on and off.

use std::{ffi::CStr, mem, ptr, sync::atomic::Ordering::Relaxed};

use busway_cuda::{cupti, cupti::*};

use crate::{
    activities,
    callbacks::{self, DRIVER, run_untraced},
    calls,
    clock::now,
    context_changes, counters,
    find_cupti::CUPTI,
    log, migrations,
    settings::Extras,
};

/// `CONCURRENT_KERNEL` is used because `KERNEL` would serialise the kernels.
const KINDS: [CUpti_ActivityKind; 4] = [
    CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
    CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_MEMCPY,
    CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_MEMCPY2,
    CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_MEMSET,
];
const RESOURCE: CUpti_CallbackDomain = CUpti_CallbackDomain::CUPTI_CB_DOMAIN_RESOURCE;
/// CUDA 13.0 numbers its functions up to 806.
const MAX_CALLBACK_ID: u32 = 2048;

pub struct Tracing {
    api: &'static Api,
    subscriber: usize,
    /// Whether the callbacks that only `--counters` needs are enabled.
    has_counter_callbacks: bool,
}

impl Tracing {
    pub fn start(api: &'static Api, extras: Extras) -> Result<Self, String> {
        let api = *CUPTI.get_or_init(|| api);
        let mut subscriber = ptr::null_mut();
        // SAFETY: the pointer is to a local. This comes first, since nothing else may be touched
        // while another profiler is subscribed.
        let subscribed = unsafe {
            cupti!(api, cuptiSubscribe(&mut subscriber, Some(callbacks::on_event), ptr::null_mut()))
        };
        subscribed.map_err(describe_error)?;
        let tracing =
            Self { api, subscriber: subscriber as usize, has_counter_callbacks: extras.counters };
        match tracing.enable() {
            Ok(()) => Ok(tracing),
            Err(error) => {
                tracing.finish(true);
                Err(describe_error(error))
            }
        }
    }

    /// Pauses tracing, as before a delayed window. CUPTI itself must still start together with
    /// CUDA. Attaching it to a running program can crash a launch, and waits for GPU work that may
    /// itself be waiting for the program.
    pub fn pause(&self) {
        // SAFETY: it takes no pointer.
        let disable = |&kind| _ = unsafe { cupti!(self.api, cuptiActivityDisable(kind)) };
        let _ = self.set_call_callbacks(false);
        context_changes::without_context_changes(|| KINDS.iter().for_each(disable));
    }

    pub fn resume(&self) -> Result<(), cupti::Error> {
        // SAFETY: it takes no pointer.
        let enable = |&kind| unsafe { cupti!(self.api, cuptiActivityEnable(kind)) };
        context_changes::without_context_changes(|| KINDS.iter().try_for_each(enable))?;
        self.set_call_callbacks(true)
    }

    /// The counters follow some of these calls even while tracing is paused.
    fn set_call_callbacks(&self, on: bool) -> Result<(), cupti::Error> {
        self.set_callbacks(on || self.has_counter_callbacks, calls::is_wanted)
    }

    /// Selects functions by name, so that those of later CUDA versions are covered too.
    fn set_callbacks(&self, on: bool, applies: fn(&str) -> bool) -> Result<(), cupti::Error> {
        let (api, subscriber) = (self.api, self.subscriber as CUpti_SubscriberHandle);
        // SAFETY: each name that CUPTI gives is a static C string.
        let set = |id| unsafe {
            let mut name = ptr::null();
            let named = api.cuptiGetCallbackName.map(|get| get(DRIVER, id, &mut name));
            (named == Some(CUptiResult::CUPTI_SUCCESS)
                && !name.is_null()
                && CStr::from_ptr(name).to_str().is_ok_and(applies))
            .then(|| cupti!(api, cuptiEnableCallback(on.into(), subscriber, DRIVER, id)))
        };
        // One success is enough: a CUPTI that is newer than the driver refuses some functions that
        // it lists.
        (1..MAX_CALLBACK_ID).filter_map(set).reduce(Result::or).unwrap_or(Ok(()))
    }

    fn enable(&self) -> Result<(), cupti::Error> {
        extern "C" fn clock() -> u64 {
            now() as u64
        }
        let (api, subscriber) = (self.api, self.subscriber as CUpti_SubscriberHandle);
        let init_finished = CUpti_CallbackIdResource::CUPTI_CBID_RESOURCE_CU_INIT_FINISHED.0;
        if self.has_counter_callbacks {
            callbacks::HAS_COUNTER_CALLBACKS.store(true, Relaxed);
            self.set_callbacks(true, counters::is_wanted)?;
            counters::start_tracking(api);
        }
        // SAFETY: the callbacks are functions of this library, which is never unloaded.
        unsafe {
            cupti!(api, cuptiActivityRegisterTimestampCallback(Some(clock)))?;
            cupti!(
                api,
                cuptiActivityRegisterCallbacks(
                    Some(activities::buffer_requested),
                    Some(activities::buffer_completed)
                )
            )?;
            self.set_callbacks(true, context_changes::is_wanted)?;
            cupti!(api, cuptiEnableCallback(1, subscriber, RESOURCE, init_finished))?;
        }
        self.resume()?;
        migrations::enable(api);
        Ok(())
    }

    /// Collects every activity buffer whose work has finished.
    pub fn flush(&mut self) {
        run_untraced(counters::flush);
        // Once the counters have stopped, their callbacks would only slow launches down.
        if !counters::is_on() && mem::take(&mut self.has_counter_callbacks) {
            let _ = self.set_callbacks(false, |name| {
                counters::is_wanted(name)
                    && !calls::is_wanted(name)
                    && !context_changes::is_wanted(name)
            });
        }
        let mut dropped = 0;
        // SAFETY: the pointer is to a local.
        unsafe {
            let _ = cupti!(self.api, cuptiActivityFlushAll(0));
            let _ = cupti!(
                self.api,
                cuptiActivityGetNumDroppedRecords(ptr::null_mut(), 0, &mut dropped)
            );
        }
        log::with(|log| log.dropped += dropped as u64);
    }

    /// Collects every buffer. Work that has not finished is lost.
    pub fn flush_all(&self) {
        let forced = CUpti_ActivityFlag::CUPTI_ACTIVITY_FLAG_FLUSH_FORCED.0;
        // SAFETY: it takes no pointer.
        let _ = unsafe { cupti!(self.api, cuptiActivityFlushAll(forced)) };
    }

    /// Collects the remaining buffers. If the program continues, this also stops tracing and
    /// unsubscribes, so that the program runs at full speed and can use CUPTI itself.
    pub fn finish(self, program_continues: bool) {
        run_untraced(counters::finish);
        if program_continues {
            self.pause();
            migrations::disable(self.api);
        }
        self.flush_all();
        if program_continues {
            let subscriber = self.subscriber as CUpti_SubscriberHandle;
            // SAFETY: the subscriber is ours.
            let _ = unsafe { cupti!(self.api, cuptiUnsubscribe(subscriber)) };
        }
    }
}

fn describe_error(error: cupti::Error) -> String {
    let fix = match error.code {
        Some(CUptiResult::CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) => {
            "Another profiler is in this process, as torch.profiler is from its first use on. \
             Turn it off, or give its trace to `busway report`"
        }
        Some(CUptiResult::CUPTI_ERROR_INSUFFICIENT_PRIVILEGES) => {
            "This system restricts profiling to administrators"
        }
        _ => "Set BUSWAY_CUPTI to a libcupti.so of the driver's CUDA version",
    };
    format!("{error}. {fix}")
}
