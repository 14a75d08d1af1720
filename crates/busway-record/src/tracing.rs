//! Turns CUPTI on and off.

use std::{ffi::CStr, mem, ptr, sync::atomic::Ordering::Relaxed};

use busway_cuda::{cupti, cupti::*};

use crate::{
    activities,
    callbacks::{self, DRIVER, as_ours},
    calls,
    clock::now,
    contexts, counters,
    find_cupti::CUPTI,
    log, migrations,
    settings::Extras,
};

/// `KERNEL` would make kernels take turns.
const KINDS: [CUpti_ActivityKind; 4] = [
    CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
    CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_MEMCPY,
    CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_MEMCPY2,
    CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_MEMSET,
];
const RESOURCE: CUpti_CallbackDomain = CUpti_CallbackDomain::CUPTI_CB_DOMAIN_RESOURCE;
/// CUDA 13.0 numbers its functions up to 806.
const MOST_FUNCTIONS: u32 = 2048;

pub struct Tracing {
    api: &'static Api,
    subscriber: usize,
    /// Whether those callbacks are on.
    watches: bool,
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
        subscribed.map_err(explain)?;
        let tracing = Self { api, subscriber: subscriber as usize, watches: extras.counters };
        match tracing.enable() {
            Ok(()) => Ok(tracing),
            Err(error) => {
                tracing.finish(true);
                Err(explain(error))
            }
        }
    }

    /// Until a window opens. CUPTI must be started with CUDA all the same: one that joins a running
    /// program can crash it in mid-launch, and waits for work that may be waiting for the program.
    pub fn pause(&self) {
        // SAFETY: it takes no pointer.
        let disable = |&kind| _ = unsafe { cupti!(self.api, cuptiActivityDisable(kind)) };
        contexts::between_changes(|| KINDS.iter().for_each(disable));
    }

    pub fn resume(&self) -> Result<(), cupti::Error> {
        // SAFETY: it takes no pointer.
        let enable = |&kind| unsafe { cupti!(self.api, cuptiActivityEnable(kind)) };
        contexts::between_changes(|| KINDS.iter().try_for_each(enable))
    }

    /// By name, so that functions which later versions add are covered.
    fn switch_callbacks(&self, on: bool, applies: fn(&str) -> bool) -> Result<(), cupti::Error> {
        let (api, subscriber) = (self.api, self.subscriber as CUpti_SubscriberHandle);
        // SAFETY: each name that CUPTI gives is a static C string.
        let switch = |id| unsafe {
            let mut name = ptr::null();
            let named = api.cuptiGetCallbackName.map(|get| get(DRIVER, id, &mut name));
            (named == Some(CUptiResult::CUPTI_SUCCESS)
                && !name.is_null()
                && CStr::from_ptr(name).to_str().is_ok_and(applies))
            .then(|| cupti!(api, cuptiEnableCallback(on.into(), subscriber, DRIVER, id)))
        };
        // A CUPTI that is newer than the driver names some that it then refuses.
        (1..MOST_FUNCTIONS).filter_map(switch).reduce(Result::or).unwrap_or(Ok(()))
    }

    fn enable(&self) -> Result<(), cupti::Error> {
        extern "C" fn clock() -> u64 {
            now() as u64
        }
        let (api, subscriber) = (self.api, self.subscriber as CUpti_SubscriberHandle);
        let started = CUpti_CallbackIdResource::CUPTI_CBID_RESOURCE_CU_INIT_FINISHED.0;
        if self.watches {
            callbacks::HAS_COUNTER_CALLBACKS.store(true, Relaxed);
            self.switch_callbacks(true, counters::is_wanted)?;
            counters::watch(api);
        }
        // SAFETY: the callbacks live for ever.
        unsafe {
            cupti!(api, cuptiActivityRegisterTimestampCallback(Some(clock)))?;
            cupti!(
                api,
                cuptiActivityRegisterCallbacks(Some(activities::lend), Some(activities::receive))
            )?;
            self.switch_callbacks(true, |name| {
                calls::is_wanted(name) || contexts::is_wanted(name)
            })?;
            cupti!(api, cuptiEnableCallback(1, subscriber, RESOURCE, started))?;
        }
        self.resume()?;
        migrations::enable(api);
        Ok(())
    }

    /// Takes every buffer whose work has finished.
    pub fn flush(&mut self) {
        as_ours(counters::flush);
        // Without counters, launches get their speed back.
        if !counters::is_on() && mem::take(&mut self.watches) {
            let _ = self.switch_callbacks(false, |name| {
                counters::is_wanted(name) && !calls::is_wanted(name) && !contexts::is_wanted(name)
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

    /// Takes the rest. If the program `goes_on`, it gets its speed back, and CUPTI for its own use.
    pub fn finish(self, goes_on: bool) {
        as_ours(counters::finish);
        let (api, forced) = (self.api, CUpti_ActivityFlag::CUPTI_ACTIVITY_FLAG_FLUSH_FORCED.0);
        // SAFETY: the subscriber is ours.
        unsafe {
            if goes_on {
                self.pause();
                migrations::disable(api);
            }
            let _ = cupti!(api, cuptiActivityFlushAll(forced));
            if goes_on {
                let _ = cupti!(api, cuptiUnsubscribe(self.subscriber as CUpti_SubscriberHandle));
            }
        }
    }
}

fn explain(error: cupti::Error) -> String {
    let fix = match error.code {
        Some(CUptiResult::CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) => {
            "Another profiler is in this process, as torch.profiler is from its first use on. \
             Turn it off, or give its trace to `busway report`"
        }
        Some(CUptiResult::CUPTI_ERROR_INSUFFICIENT_PRIVILEGES) => {
            "This system keeps profiling for its administrator"
        }
        _ => "Set BUSWAY_CUPTI to a libcupti.so of the driver's CUDA version",
    };
    format!("{error}. {fix}")
}
