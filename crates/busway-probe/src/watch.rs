//! Monitors PCIe throughput through NVML, without loading the links.

use std::{
    thread,
    time::{Duration, Instant},
};

use busway::cuda::Device;
use busway_data::{Link, Rate, traffic::Traffic};
use nvml_wrapper::Nvml;

use crate::{error::Error, nvml::NvmlDevice, probed_gpu::find_in_nvml};

const POLL: Duration = Duration::from_millis(10);

pub struct Watch {
    nvml: Nvml,
    gpus: Vec<(usize, Device)>,
    started: Instant,
}

impl Watch {
    pub fn new(gpus: &[usize]) -> Result<Self, Error> {
        let gpus = gpus
            .iter()
            .map(|&index| Ok((index, Device::get(index)?)))
            .collect::<Result<_, Error>>()?;
        let nvml = Nvml::init().map_err(|error| Error::NoNvml(error.to_string()))?;
        Ok(Self { nvml, gpus, started: Instant::now() })
    }

    /// Watches every GPU for one interval.
    pub fn next(&self, interval: Duration) -> Result<Vec<Traffic>, Error> {
        let end = Instant::now() + interval;
        let watch = |&(index, device): &(usize, Device)| {
            let nvml_device = find_in_nvml(&self.nvml, device)
                .ok_or_else(|| Error::NoNvml(format!("it does not list GPU {index}")))?;
            let replays_before = nvml_device.replays();
            let counted = counted(&nvml_device, end);
            let rates = counted.or_else(|| sampled(&nvml_device, end));
            thread::sleep(end.saturating_duration_since(Instant::now()));
            let view = nvml_device.view();
            Ok(Traffic {
                elapsed: (end - self.started).into(),
                gpu: index,
                up: rates.map(|rates| rates[0]),
                down: rates.map(|rates| rates[1]),
                is_sampled: counted.is_none(),
                busy_percent: nvml_device.busy_percent(),
                link: view.state,
                best_link: view.best,
                replays: nvml_device
                    .replays()
                    .zip(replays_before)
                    .map(|(after, before)| after.saturating_sub(before)),
            })
        };
        thread::scope(|scope| {
            let threads: Vec<_> = self.gpus.iter().map(|gpu| scope.spawn(|| watch(gpu))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("watching does not panic"))
                .collect()
        })
    }
}

fn counted(nvml_device: &NvmlDevice<'_>, end: Instant) -> Option<[Rate; 2]> {
    let mut meter = ThroughputMeter::new(nvml_device.view().best.unwrap_or(Link::FASTEST));
    let mut last = (nvml_device.byte_counters()?, Instant::now());
    while last.1 < end {
        thread::sleep(POLL.min(end - last.1));
        let now = (nvml_device.byte_counters()?, Instant::now());
        meter.add(last.0, now.0, now.1 - last.1);
        last = now;
    }
    meter.rates()
}

fn sampled(nvml_device: &NvmlDevice<'_>, end: Instant) -> Option<[Rate; 2]> {
    let mut samples = vec![nvml_device.sampled_rates()?];
    while Instant::now() + 4 * POLL < end {
        samples.push(nvml_device.sampled_rates()?);
        thread::sleep(POLL);
    }
    Some([0, 1].map(|way| {
        Rate(samples.iter().map(|rates| rates[way].0).sum::<f64>() / samples.len() as f64)
    }))
}

/// Adds up counters that a full link wraps many times a second.
struct ThroughputMeter {
    /// In a longer gap a counter could wrap completely, so such a gap is left out.
    longest_gap: Duration,
    bytes: [u64; 2],
    time: Duration,
}

impl ThroughputMeter {
    fn new(link: Link) -> Self {
        let longest_gap = Duration::from_nanos((f64::from(u32::MAX) / link.rate().0) as u64);
        Self { longest_gap, bytes: [0; 2], time: Duration::ZERO }
    }

    fn add(&mut self, before: [u32; 2], after: [u32; 2], gap: Duration) {
        if gap < self.longest_gap {
            self.bytes =
                [0, 1].map(|way| self.bytes[way] + u64::from(after[way].wrapping_sub(before[way])));
            self.time += gap;
        }
    }

    fn rates(&self) -> Option<[Rate; 2]> {
        (!self.time.is_zero())
            .then(|| self.bytes.map(|bytes| Rate(bytes as f64 / self.time.as_nanos() as f64)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wraps_are_followed_and_long_gaps_left_out() {
        let mut meter = ThroughputMeter::new(Link::new(5, 16).unwrap());
        meter.add([0, 0], [7, 7], Duration::from_millis(100));
        assert_eq!(meter.rates(), None);
        meter.add([u32::MAX - 99_999_999, 0], [400_000_000, 10_000_000], Duration::from_millis(10));
        assert_eq!(meter.rates(), Some([Rate(50.0), Rate(1.0)]));
    }
}
