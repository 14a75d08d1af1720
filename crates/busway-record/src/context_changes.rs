//! Prevents tracing from being turned on or off while a context is being created or destroyed,
//! since CUPTI could then miss that context.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use crate::driver_call::DriverCall;

/// The longest time that the program and the recorder wait for each other.
const TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

static CHANGES_IN_PROGRESS: AtomicUsize = AtomicUsize::new(0);
static IS_TOGGLING_TRACING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The correlation ID of the call in which this thread is changing a context.
    static CURRENT_CHANGE: Cell<Option<u32>> = const { Cell::new(None) };
}

pub fn is_wanted(function: &str) -> bool {
    ["cuCtxCreate", "cuCtxDestroy", "cuDevicePrimaryCtxRe"]
        .iter()
        .any(|prefix| function.starts_with(prefix))
}

pub fn on_call(call: &DriverCall<'_>) {
    let correlation = Some(call.data.correlationId);
    if !call.is_entering() && CURRENT_CHANGE.get() == correlation {
        CURRENT_CHANGE.set(None);
        CHANGES_IN_PROGRESS.fetch_sub(1, SeqCst);
    } else if call.is_entering() && CURRENT_CHANGE.get().is_none() {
        CURRENT_CHANGE.set(correlation);
        // The count rises before the flag is read, so that one side always sees the other. It falls
        // again during each sleep, so that the recorder can proceed.
        CHANGES_IN_PROGRESS.fetch_add(1, SeqCst);
        let started = Instant::now();
        while IS_TOGGLING_TRACING.load(SeqCst) && started.elapsed() < TIMEOUT {
            CHANGES_IN_PROGRESS.fetch_sub(1, SeqCst);
            thread::sleep(POLL_INTERVAL);
            CHANGES_IN_PROGRESS.fetch_add(1, SeqCst);
        }
    }
}

/// Runs `toggle` while no thread is creating or destroying a context.
pub fn without_context_changes<T>(toggle: impl FnOnce() -> T) -> T {
    IS_TOGGLING_TRACING.store(true, SeqCst);
    let started = Instant::now();
    while CHANGES_IN_PROGRESS.load(SeqCst) > 0 && started.elapsed() < TIMEOUT {
        thread::sleep(POLL_INTERVAL);
    }
    let result = toggle();
    IS_TOGGLING_TRACING.store(false, SeqCst);
    result
}

#[cfg(test)]
mod tests {
    use busway_cuda::cupti::{CUpti_ApiCallbackSite as Site, CUpti_CallbackData};

    use super::*;

    #[test]
    fn tracing_is_never_toggled_during_a_context_change() {
        let is_changing = AtomicBool::new(false);
        let callback = |site| {
            let data = CUpti_CallbackData { callbackSite: site, ..Default::default() };
            on_call(&DriverCall { data: &data, function: "cuCtxCreate_v2" });
        };
        thread::scope(|scope| {
            let program = scope.spawn(|| {
                for _ in 0..50 {
                    callback(Site::CUPTI_API_ENTER);
                    is_changing.store(true, SeqCst);
                    thread::sleep(Duration::from_millis(1));
                    is_changing.store(false, SeqCst);
                    callback(Site::CUPTI_API_EXIT);
                }
            });
            while !program.is_finished() {
                without_context_changes(|| assert!(!is_changing.load(SeqCst)));
                thread::sleep(Duration::from_millis(2));
            }
        });
    }
}
