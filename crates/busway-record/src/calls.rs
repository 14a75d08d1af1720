//! Records the driver calls that copy, wait, pin or allocate, each with the line that made it.
//!
//! The runtime API reaches these too. Launches are most of a program's calls, and are left out, but for
//! graphs and collectives.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use busway_data::{
    recording::{Call, Id, Record},
    trace::CallKind,
};

use crate::{
    clock::now, driver_call::DriverCall, log, migrations, nvtx, open_ranges, preload, sites,
    thread_id,
};

/// Few others use it, so watching it costs little.
const NCCL_LAUNCH: &str = "cuLaunchKernelEx";

static HAS_WARNED: AtomicBool = AtomicBool::new(false);

// With no destructors, so that they work in a thread that is ending.
thread_local! {
    /// The site of the call that this thread is in, which is known by its correlation.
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
        SITE.set((data.correlationId, sites::here()));
        // SAFETY: CUPTI keeps this word for us until the call's exit.
        return unsafe { data.correlationData.write(now() as u64) };
    }
    // Recording may have started during this call.
    let (end, (correlation, site)) = (now(), SITE.get());
    if correlation != data.correlationId {
        return;
    }
    // SAFETY: as above.
    let start = unsafe { data.correlationData.read() } as i64;
    let (memory, takeover) = (allocated(call), preload::staged_copy_id());
    // The program's call began before the first one of busway's, perhaps with a long wait.
    let staged_at = takeover.and_then(|_| preload::staged_copy_start());
    let start = staged_at.map_or(start, |staged_at| start.min(staged_at));
    log::with(|log| {
        open_ranges::catch_up(log);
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
        if function == "cuMemAllocManaged"
            && !migrations::are_traced()
            && !HAS_WARNED.swap(true, Relaxed)
        {
            let warning = "CUPTI cannot trace managed memory here, so its migrations are missing.";
            log.define(&Record::Warning(warning.to_owned()));
        }
    });
}

/// The address and size that a call allocated or pinned.
fn allocated(call: &DriverCall<'_>) -> Option<[u64; 2]> {
    let gives_address = match call.function {
        _ if !call.has_succeeded() => return None,
        "cuMemAlloc_v2" | "cuMemAllocManaged" | "cuMemAllocHost_v2" | "cuMemHostAlloc" => true,
        "cuMemHostRegister_v2" | "cuMemMap" => false,
        _ => return None,
    };
    // SAFETY: each of these takes an address, or a place that it has written one to, and then a size.
    unsafe {
        let [first, size] = call.words()?;
        Some([if gives_address { *(first as *const u64).as_ref()? } else { first }, size])
    }
}
