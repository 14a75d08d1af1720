//! Records the driver calls that copy, wait, pin or allocate, each with the line that made it.
//!
//! Runtime API calls are covered, since they call the driver. Kernel launches make up most of a
//! program's calls, so they are left out, except for graph launches and NCCL collectives.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use busway_data::{
    recording::{Call, Id, Record},
    trace::CallKind,
};

use crate::{
    clock::now, driver_call::DriverCall, file_sources, log, migrations, nvtx, open_ranges, preload,
    sampling, sites, thread_id,
};

/// NCCL launches its kernels with this function. Little else does, so a callback on it is cheap.
const NCCL_LAUNCH: &str = "cuLaunchKernelEx";

static HAS_WARNED: AtomicBool = AtomicBool::new(false);

// This has no destructor, so it still works in a thread that is exiting.
thread_local! {
    /// The correlation ID and the call site of the call that this thread is in.
    static SITE: Cell<(u32, Option<Id>)> = const { Cell::new((0, None)) };
}

pub fn is_wanted(function: &str) -> bool {
    CallKind::of(function).is_some_and(|kind| {
        kind != CallKind::Launch
            || ["cuGraphLaunch", NCCL_LAUNCH].iter().any(|name| function.starts_with(name))
    })
}

pub fn on_call(call: &DriverCall<'_>) {
    let (data, function) = (call.data, call.function);
    if function.starts_with(NCCL_LAUNCH) && !nvtx::is_in_nccl() {
        return;
    }
    if call.is_entering() {
        SITE.set((data.correlationId, sites::current()));
        let start = now();
        sampling::note_this_thread(start);
        // SAFETY: CUPTI keeps this word for us until the call's exit.
        return unsafe { data.correlationData.write(start as u64) };
    }
    // Recording may have started during this call.
    let (end, (correlation, site)) = (now(), SITE.get());
    if correlation != data.correlationId {
        return;
    }
    // SAFETY: as above.
    let start = unsafe { data.correlationData.read() } as i64;
    let (memory, takeover) = (allocated_range(call), preload::staged_copy_id());
    // Under `--accelerate`, the program's copy began before busway's first driver call, and may
    // have waited for its stream since then.
    let staged_at = takeover.and_then(|_| preload::staged_copy_start());
    let start = staged_at.map_or(start, |staged_at| start.min(staged_at));
    let file_source = takeover.is_none().then(|| file_sources::of(call)).flatten();
    log::with(|log| {
        open_ranges::record_missing_starts(log);
        let record = Call {
            duration: end.wrapping_sub(start) as u64,
            thread: thread_id::current(),
            function: log.name(function.as_bytes()),
            correlation,
            site,
            takeover,
            memory,
        };
        log.push(start, &Record::Call(record));
        file_source.iter().for_each(|record| log.push(start, record));
        if function == "cuMemAllocManaged"
            && !migrations::are_traced()
            && !HAS_WARNED.swap(true, Relaxed)
        {
            let warning = "CUPTI cannot trace managed (unified) memory on this system, so page migrations are not recorded.";
            log.define(&Record::Warning(warning.to_owned()));
        }
    });
}

/// Returns the address and size of the memory that a call allocated or pinned.
fn allocated_range(call: &DriverCall<'_>) -> Option<[u64; 2]> {
    let returns_address = match call.function {
        _ if !call.has_succeeded() => return None,
        "cuMemAlloc_v2" | "cuMemAllocManaged" | "cuMemAllocHost_v2" | "cuMemHostAlloc" => true,
        "cuMemHostRegister_v2" | "cuMemMap" => false,
        _ => return None,
    };
    // SAFETY: the first parameter of each is an address or a pointer to one, and the second is a
    // size.
    unsafe {
        let [first, size] = call.param_words()?;
        Some([if returns_address { *(first as *const u64).as_ref()? } else { first }, size])
    }
}
