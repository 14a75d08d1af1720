//! Profiles one GPU: opens a range around each launch, and logs the counters of those ranges.

use std::{
    mem::{self, ManuallyDrop},
    time::{Duration, Instant},
};

use busway_cuda::{
    Device,
    cupti::{Api, Chip, RangeProfiler},
};
use busway_data::{
    counters::Counter,
    recording::{Counted, Record},
};

use super::{error::CounterError, metrics, pending::TrackedContext};
use crate::log;

/// Decoding the counters costs far more than collecting one range, so ranges are decoded in
/// batches.
const MAX_RANGES: usize = 256;
const MAX_RANGE_AGE: Duration = Duration::from_millis(250);

/// A launch's timestamp, and its record without the counts.
pub type Launch = (i64, Counted);

/// Every method except `new` may wait for all the work in the context.
pub struct DeviceProfiler {
    pub owner: TrackedContext,
    pub device: Device,
    /// This is dropped only if its context still exists, since destroying a context frees it.
    profiler: ManuallyDrop<RangeProfiler>,
    counters: Vec<Counter>,
    /// The launch in each range, by range number. It is `None` unless the range holds exactly one
    /// launch.
    launches: Vec<Option<Launch>>,
    first_opened: Instant,
}

impl DeviceProfiler {
    pub fn new(
        api: &'static Api,
        owner: TrackedContext,
        device: Device,
    ) -> Result<Self, CounterError> {
        let _current = owner.context.enter()?;
        api.start_profiler()?;
        let (metrics, counters) = metrics::for_chip(api, &Chip::of(api, owner.context, device)?)?;
        let profiler = ManuallyDrop::new(RangeProfiler::new(owner.context, metrics, MAX_RANGES)?);
        Ok(Self {
            owner,
            device,
            profiler,
            counters,
            launches: Vec::new(),
            first_opened: Instant::now(),
        })
    }

    pub fn open_range(&mut self) -> Result<(), CounterError> {
        // Copies that are still running would otherwise be counted as the kernel's traffic.
        self.owner.context.synchronize()?;
        let _current = self.owner.context.enter()?;
        self.profiler.open(self.launches.len())?;
        if self.launches.is_empty() {
            self.first_opened = Instant::now();
        }
        Ok(())
    }

    pub fn close_range(&mut self, launch: Option<Launch>) -> Result<(), CounterError> {
        let _current = self.owner.context.enter()?;
        self.profiler.close()?;
        self.launches.push(launch);
        Ok(())
    }

    pub fn should_decode(&self) -> bool {
        self.launches.len() >= MAX_RANGES || self.first_opened.elapsed() >= MAX_RANGE_AGE
    }

    pub fn decode_and_log(&mut self) -> Result<(), CounterError> {
        let _current = self.owner.context.enter()?;
        let (ranges, launches) = (self.profiler.take()?, mem::take(&mut self.launches));
        for (number, values) in ranges {
            if let Some(&Some((time, launch))) = launches.get(number) {
                // A counter that overflowed or was not collected is NaN.
                let values = self.counters.iter().zip(values).filter(|pair| pair.1 >= 0.0);
                let counts =
                    values.map(|(&counter, value)| (counter, value.round() as u64)).collect();
                log::with(|log| log.push(time, &Record::Counted(Counted { counts, ..launch })));
            }
        }
        Ok(())
    }
}

impl Drop for DeviceProfiler {
    fn drop(&mut self) {
        if self.owner.exists()
            && let Ok(_current) = self.owner.context.enter()
        {
            // SAFETY: this is the profiler's last use.
            unsafe { ManuallyDrop::drop(&mut self.profiler) };
        }
    }
}
