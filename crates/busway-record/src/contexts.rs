//! Keeps tracing from being switched while a context is half made or half gone, which CUPTI may miss.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use crate::driver_call::DriverCall;

/// Neither side waits longer for the other.
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_micros(200);

static CHANGING: AtomicUsize = AtomicUsize::new(0);
static IS_SWITCHING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The correlation of the call that this thread is counted in.
    static CHANGE: Cell<Option<u32>> = const { Cell::new(None) };
}

pub fn is_wanted(function: &str) -> bool {
    ["cuCtxCreate", "cuCtxDestroy", "cuDevicePrimaryCtxRe"]
        .iter()
        .any(|it| function.starts_with(it))
}

pub fn on_call(call: &DriverCall<'_>) {
    let correlation = Some(call.data.correlationId);
    if !call.is_entering() && CHANGE.get() == correlation {
        CHANGE.set(None);
        CHANGING.fetch_sub(1, SeqCst);
    } else if call.is_entering() && CHANGE.get().is_none() {
        CHANGE.set(correlation);
        // It counts itself before it looks, and steps back while it waits.
        CHANGING.fetch_add(1, SeqCst);
        let started = Instant::now();
        while IS_SWITCHING.load(SeqCst) && started.elapsed() < PATIENCE {
            CHANGING.fetch_sub(1, SeqCst);
            thread::sleep(POLL);
            CHANGING.fetch_add(1, SeqCst);
        }
    }
}

pub fn between_changes<T>(switch: impl FnOnce() -> T) -> T {
    IS_SWITCHING.store(true, SeqCst);
    let started = Instant::now();
    while CHANGING.load(SeqCst) > 0 && started.elapsed() < PATIENCE {
        thread::sleep(POLL);
    }
    let result = switch();
    IS_SWITCHING.store(false, SeqCst);
    result
}

#[cfg(test)]
mod tests {
    use busway_cuda::cupti::{CUpti_ApiCallbackSite as Site, CUpti_CallbackData};

    use super::*;

    #[test]
    fn a_switch_never_meets_a_change() {
        let is_changing = AtomicBool::new(false);
        let tell = |site| {
            let data = CUpti_CallbackData { callbackSite: site, ..Default::default() };
            on_call(&DriverCall { data: &data, function: "cuCtxCreate_v2" });
        };
        thread::scope(|scope| {
            let program = scope.spawn(|| {
                for _ in 0..50 {
                    tell(Site::CUPTI_API_ENTER);
                    is_changing.store(true, SeqCst);
                    thread::sleep(Duration::from_millis(1));
                    is_changing.store(false, SeqCst);
                    tell(Site::CUPTI_API_EXIT);
                }
            });
            while !program.is_finished() {
                between_changes(|| assert!(!is_changing.load(SeqCst)));
                thread::sleep(Duration::from_millis(2));
            }
        });
    }
}
