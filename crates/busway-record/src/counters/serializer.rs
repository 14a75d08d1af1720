//! Serialises kernel launches, so that each one is profiled alone.
//!
//! A call to the profiler may wait for all of a context's work, or make later work wait. That would
//! hang a kernel that waits for a later one, and would break a graph capture. So the profiler is
//! used only while the process has no GPU work or capture in progress, and every wait for that has
//! a timeout.

use std::{mem, time::Duration};

use busway_cuda::{StreamRef, cupti::Api};
use busway_data::{
    counters::Allocated,
    recording::{Counted, Record},
};
use foldhash::HashSet;

use super::{
    device_profiler::{DeviceProfiler, Launch},
    error::CounterError,
    pending::{Completion, PendingWork, TrackedContext},
};
use crate::{clock::now, log, sites};

/// How long to wait for a kernel to finish. One that takes longer may be waiting for the blocked
/// thread.
pub const KERNEL_TIMEOUT: Duration = Duration::from_secs(5);

struct OpenRange {
    owner: TrackedContext,
    /// This becomes `None` if other work is queued while the range is open.
    launch: Option<Launch>,
    /// Whether the launching thread is still in its call.
    is_launching: bool,
}

/// The state that [`Serializer::before_call`] passes to [`Serializer::after_call`].
#[derive(Clone, Copy)]
pub struct CallState {
    completion: Completion,
    is_counted: bool,
}

pub struct Serializer {
    api: &'static Api,
    /// This is false outside the recording's window, where work is only tracked.
    pub is_counting: bool,
    pub captures: usize,
    pub allocated: Allocated,
    /// The number of calls that have been entered and have not returned.
    calls_in_progress: usize,
    pending: PendingWork,
    /// Whether a launch waits for earlier, uncounted kernels. This stops after the first timeout.
    waits_for_pending: bool,
    /// The names of the kernels that have run for longer than [`KERNEL_TIMEOUT`].
    timed_out_kernels: HashSet<Box<[u8]>>,
    /// There is at most one for each GPU, whose counters serve one context at a time.
    profilers: Vec<DeviceProfiler>,
    range: Option<OpenRange>,
}

impl Serializer {
    pub fn new(api: &'static Api) -> Self {
        Self {
            api,
            is_counting: false,
            captures: 0,
            allocated: Allocated::default(),
            calls_in_progress: 0,
            pending: PendingWork::default(),
            waits_for_pending: true,
            timed_out_kernels: HashSet::default(),
            profilers: Vec::new(),
            range: None,
        }
    }

    /// Whether a thread is making a counted launch, which the others should let finish.
    pub fn is_launch_in_progress(&self) -> bool {
        self.range.as_ref().is_some_and(|range| range.is_launching && range.launch.is_some())
    }

    fn is_idle(&mut self) -> Result<bool, CounterError> {
        Ok(self.calls_in_progress == 0 && self.captures == 0 && self.pending.is_empty()?)
    }

    /// Returns whether the process is idle. If so, closes the open range, and logs the batches that
    /// are ready, or `all` of them.
    pub fn collect_if_idle(&mut self, all: bool) -> Result<bool, CounterError> {
        if !self.is_idle()? {
            return Ok(false);
        }
        self.profilers.retain(|profiler| profiler.owner.exists());
        let range = self.range.take();
        for profiler in &mut self.profilers {
            if let Some(range) = range.as_ref().filter(|range| range.owner == profiler.owner) {
                profiler.close_range(range.launch)?;
            }
            if all || profiler.should_decode() {
                profiler.decode_and_log()?;
            }
        }
        Ok(true)
    }

    /// Logs everything and frees the GPUs' counters, if the process is idle or soon becomes so.
    /// Returns whether they are free.
    pub fn release(&mut self) -> Result<bool, CounterError> {
        if !self.profilers.is_empty() {
            self.wait_for_pending()?;
            if self.collect_if_idle(true)? {
                self.profilers.clear();
            }
        }
        Ok(self.profilers.is_empty())
    }

    /// Disables the profilers if that is safe, and otherwise leaks them.
    pub fn abandon(mut self) {
        if !self.is_idle().unwrap_or(false) {
            mem::forget(mem::take(&mut self.profilers));
        }
    }

    fn wait_for_pending(&mut self) -> Result<(), CounterError> {
        if self.waits_for_pending && self.captures == 0 {
            self.waits_for_pending = self.pending.wait(KERNEL_TIMEOUT)?;
        }
        Ok(())
    }

    /// Runs before a call that queues work. `name` is that of a kernel or graph, or `None` for a
    /// stream wait.
    pub fn before_call(
        &mut self,
        stream: StreamRef<'_>,
        name: Option<&[u8]>,
        correlation: u32,
    ) -> Result<CallState, CounterError> {
        let is_collective = |name: &[u8]| name.windows(4).any(|part| part == b"nccl");
        let name =
            name.filter(|&name| !is_collective(name) && !self.timed_out_kernels.contains(name));
        let counted = name.filter(|_| self.is_counting && stream.is_green() == Ok(false));
        if counted.is_some() {
            self.wait_for_pending()?;
        }
        let is_idle = (counted.is_some() || self.range.is_some()) && self.collect_if_idle(false)?;
        self.range.iter_mut().for_each(|range| range.launch = None);
        let counted = counted.filter(|_| is_idle);
        if let Some(name) = counted {
            self.open_range(TrackedContext::of(stream)?, name, correlation)?;
        }
        self.calls_in_progress += 1;
        let completion =
            if name.is_some() { Completion::Independent } else { Completion::MayWaitForHost };
        Ok(CallState { completion, is_counted: counted.is_some() })
    }

    fn open_range(
        &mut self,
        owner: TrackedContext,
        name: &[u8],
        correlation: u32,
    ) -> Result<(), CounterError> {
        let device = owner.context.device()?;
        let mut found = self.profilers.iter().position(|profiler| profiler.device == device);
        if let Some(other) = found.take_if(|found| self.profilers[*found].owner != owner) {
            self.profilers.swap_remove(other).decode_and_log()?;
        }
        if found.is_none() {
            self.profilers.push(DeviceProfiler::new(self.api, owner, device)?);
        }
        let index = found.unwrap_or(self.profilers.len() - 1);
        let site = sites::current();
        self.profilers[index].open_range()?;
        let launch = log::with(|log| {
            let (device, name) = (device.as_raw() as u32, log.name(name));
            log.devices.insert(device);
            let (allocated, counts) = (self.allocated, Default::default());
            (now(), Counted { device, correlation, name, site, allocated, counts })
        });
        self.range = Some(OpenRange { owner, launch, is_launching: true });
        Ok(())
    }

    /// Runs after a call that queues work. `stream` is `None` if the call failed.
    pub fn after_call(
        &mut self,
        state: CallState,
        stream: Option<StreamRef<'_>>,
        name: &[u8],
    ) -> Result<(), CounterError> {
        // If recording the event fails, the call stays in progress, so the process never counts as
        // idle again.
        stream.map(|stream| self.pending.record(stream, state.completion)).transpose()?;
        self.calls_in_progress -= 1;
        let Some(range) = self.range.as_mut().filter(|_| state.is_counted) else { return Ok(()) };
        range.is_launching = false;
        range.launch = range.launch.filter(|_| stream.is_some());
        if !self.pending.wait(KERNEL_TIMEOUT)? && self.timed_out_kernels.insert(name.into()) {
            let warning = format!(
                "{} ran for over {} s and may be waiting for later work, so its other launches are not counted.",
                String::from_utf8_lossy(&name[..name.len().min(100)]),
                KERNEL_TIMEOUT.as_secs()
            );
            log::with(|log| log.define(&Record::Warning(warning)));
        }
        self.collect_if_idle(false).map(drop)
    }
}
