//! `--contents`: hashes the host memory of each copy, at a time when it holds the bytes that were
//! copied.

mod copies;
mod hash;
mod scratch;

use std::{
    ffi::c_void,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use busway_cuda::{StreamRef, call};
use busway_data::recording::{Hashed, Record};
use busway_host::hook_guard;

use crate::{clock::now, driver_call::DriverCall, log, preload};
use copies::HashTime;
use hash::Region;

static IS_ENABLED: AtomicBool = AtomicBool::new(false);

/// The first call with `on` starts the worker threads.
pub fn set_enabled(on: bool) {
    if on {
        hash::start_workers();
        log::with(|log| log.define(&Record::Hashing));
    }
    IS_ENABLED.store(on, Relaxed);
}

pub fn on_call(call: &DriverCall<'_>) {
    // The driver calls of a staged copy move chunks of busway's staging buffer, not the program's
    // data.
    if !IS_ENABLED.load(Relaxed) || !call.has_succeeded() || preload::staged_copy_id().is_some() {
        return;
    }
    let Some((copies, stream)) = copies::host_regions(call) else { return };
    // A copy that is captured into a graph has not run, and reads its address again at each launch.
    if copies.is_empty() || stream.is_some_and(|stream| stream.is_capturing() != Ok(false)) {
        return;
    }
    let job = |hash_time| HashJob {
        regions: copies.iter().filter(|copy| copy.1 == hash_time).map(|copy| copy.0).collect(),
        correlation: call.data.correlationId,
        hash_time,
    };
    job(HashTime::AtReturn).run();
    if let Some(stream) = stream {
        job(HashTime::InStream).enqueue(stream);
    }
}

struct HashJob {
    regions: Vec<Region>,
    correlation: u32,
    hash_time: HashTime,
}

impl HashJob {
    fn run(&self) {
        let (correlation, was_in_stream) = (self.correlation, self.hash_time == HashTime::InStream);
        for region in &self.regions {
            let start = now();
            if let Some(hash) = region.hash() {
                let (duration, bytes) = ((now() - start) as u64, region.len() as u64);
                let hashed = Hashed { duration, correlation, bytes, hash, was_in_stream };
                log::with(|log| log.push(start, &Record::Hashed(hashed)));
            }
        }
    }

    /// Queues the job as a host function directly behind the copy. It then runs before the program
    /// can see that the copy is done, and so before the buffer is reused.
    fn enqueue(self, stream: StreamRef<'_>) {
        unsafe extern "C" fn run(job: *mut c_void) {
            // SAFETY: the pointer is the box that is leaked below, and the driver calls this only
            // once.
            hook_guard(|| unsafe { Box::from_raw(job.cast::<HashJob>()) }.run());
        }
        if self.regions.is_empty() {
            return;
        }
        let job = Box::into_raw(Box::new(self));
        // SAFETY: this library is never unloaded. If the call fails, the box is still ours.
        unsafe {
            if call!(cuLaunchHostFunc(stream.as_raw(), Some(run), job.cast())).is_err() {
                drop(Box::from_raw(job));
            }
        }
    }
}
