//! Turns the tracing of managed-memory (unified memory) migrations on and off.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use busway_cuda::{cupti, cupti::*};

const MIGRATIONS: CUpti_ActivityKind =
    CUpti_ActivityKind::CUPTI_ACTIVITY_KIND_UNIFIED_MEMORY_COUNTER;

static ARE_TRACED: AtomicBool = AtomicBool::new(false);

pub fn are_traced() -> bool {
    ARE_TRACED.load(Relaxed)
}

/// This fails until `cuInit` has finished, so it is tried again then. On some platforms it always
/// fails.
pub fn enable(api: &Api) {
    use CUpti_ActivityUnifiedMemoryCounterKind as Kind;
    let mut counters = [
        Kind::CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_HTOD,
        Kind::CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOH,
        Kind::CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOD,
    ]
    .map(|kind| CUpti_ActivityUnifiedMemoryCounterConfig {
        scope: CUpti_ActivityUnifiedMemoryCounterScope::CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_SCOPE_PROCESS_ALL_DEVICES,
        kind,
        deviceId: 0,
        enable: 1,
    });
    if !are_traced() {
        let (start, count) = (counters.as_mut_ptr(), counters.len() as u32);
        // SAFETY: the array holds `count` items.
        let enabled = unsafe {
            cupti!(api, cuptiActivityConfigureUnifiedMemoryCounter(start, count))
                .and_then(|()| cupti!(api, cuptiActivityEnable(MIGRATIONS)))
        };
        ARE_TRACED.store(enabled.is_ok(), Relaxed);
    }
}

pub fn disable(api: &Api) {
    // SAFETY: the function takes no pointer.
    let _ = unsafe { cupti!(api, cuptiActivityDisable(MIGRATIONS)) };
    ARE_TRACED.store(false, Relaxed);
}
