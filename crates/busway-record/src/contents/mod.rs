//! `--contents`: hashes the host's side of each copy, at a moment when it holds what crossed.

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
use copies::Final;
use hash::Region;

static IS_ON: AtomicBool = AtomicBool::new(false);

/// Call with signals blocked, as it starts threads.
pub fn switch(on: bool) {
    if on {
        hash::start_workers();
        log::with(|log| log.define(&Record::Hashing));
    }
    IS_ON.store(on, Relaxed);
}

pub fn on_call(call: &DriverCall<'_>) {
    // The copies that `busway run` makes are pieces of its ring.
    if !IS_ON.load(Relaxed) || !call.has_succeeded() || preload::staged_copy_id().is_some() {
        return;
    }
    let Some((copies, stream)) = copies::of(call) else { return };
    // A captured copy has not run, and will read its address anew at each launch of its graph.
    if copies.is_empty() || stream.is_some_and(|stream| stream.is_capturing() != Ok(false)) {
        return;
    }
    let work = |moment| Work {
        regions: copies.iter().filter(|copy| copy.1 == moment).map(|copy| copy.0).collect(),
        correlation: call.data.correlationId,
        moment,
    };
    work(Final::Now).run();
    if let Some(stream) = stream {
        work(Final::InStream).queue_on(stream);
    }
}

struct Work {
    regions: Vec<Region>,
    correlation: u32,
    moment: Final,
}

impl Work {
    fn run(&self) {
        let (correlation, was_in_stream) = (self.correlation, self.moment == Final::InStream);
        for region in &self.regions {
            let start = now();
            if let Some(hash) = region.hash() {
                let (duration, bytes) = ((now() - start) as u64, region.len() as u64);
                let hashed = Hashed { duration, correlation, bytes, hash, was_in_stream };
                log::with(|log| log.push(start, &Record::Hashed(hashed)));
            }
        }
    }

    /// Right behind the copy, the hashing comes before anything can learn that the copy is done, and
    /// so before the buffer's next use.
    fn queue_on(self, stream: StreamRef<'_>) {
        unsafe extern "C" fn run(work: *mut c_void) {
            // SAFETY: it is the box from below, and the driver calls this once.
            hook_guard(|| unsafe { Box::from_raw(work.cast::<Work>()) }.run());
        }
        if self.regions.is_empty() {
            return;
        }
        let work = Box::into_raw(Box::new(self));
        // SAFETY: this library is never unloaded. If the call fails, the box is still ours.
        unsafe {
            if call!(cuLaunchHostFunc(stream.as_raw(), Some(run), work.cast())).is_err() {
                drop(Box::from_raw(work));
            }
        }
    }
}
