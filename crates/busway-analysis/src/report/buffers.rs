//! What kernels load and store, in each of the two memories.

use std::{cmp::Reverse, collections::BTreeMap};

use busway_data::{
    Rate,
    counters::{Counter, Counts, SECTOR},
    trace::{CountedLaunch, Trace},
};
use serde::Serialize;

use super::{
    ceiling::{Basis, Ceiling},
    totals::Device,
};

/// The most sectors in a request to L2, which is a cache line.
const LINE: f64 = 4.0;
/// Sectors for a warp's load: the most if its addresses are contiguous, and the most at all.
const WARP: [f64; 2] = [16.0, 32.0];
/// Requests that fill less of a line than this are scattered.
const SCATTERED: f64 = 0.5;
/// Of the pinned rate, what a kernel's own loads reach.
const KERNEL_SHARE: f64 = 0.92;
/// Loads at this many times the link's rate did not cross it: L2 held their data.
const CACHED: f64 = 2.0;
/// A smaller part of a kernel's time can hide behind its other work.
const MIN_PCIE_SHARE: f64 = 0.25;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Buffers {
    #[serde(flatten)]
    pub bandwidths: Bandwidths,
    pub uncounted_kernels: u64,
    pub total: KernelTraffic,
    /// By name, longest first.
    pub kernels: Vec<KernelTraffic>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Bandwidths {
    /// The link's, each way.
    #[serde(rename = "system_gb_per_s")]
    pub system: Rate,
    #[serde(rename = "device_gb_per_s")]
    pub device: Option<Rate>,
    #[serde(skip)]
    is_link_measured: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct KernelTraffic {
    pub name: String,
    pub launches: u64,
    pub dur_ns: i64,
    pub system: Traffic,
    pub device: Traffic,
    /// The part of `device` that L2 did not absorb.
    pub dram: Option<Traffic>,
    /// Of loads from device memory.
    pub l2_hit_rate: Option<f64>,
    pub sectors_per_request: Option<f64>,
    pub request: Request,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// One to L2. Four sectors are best.
    L2,
    /// A warp's load, on a GPU that cannot count the others. Over 16 sectors are scattered.
    Warp,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Traffic {
    pub loaded_bytes: u64,
    pub stored_bytes: u64,
    pub bytes: u64,
    /// Of the memory's bandwidth, over the kernels' time.
    pub loaded_share: Option<f64>,
    pub stored_share: Option<f64>,
    pub share: Option<f64>,
}

/// One launch, or the sum of several.
#[derive(Clone, Copy)]
pub struct Measured {
    pub counts: Counts,
    pub launches: u64,
    pub duration: i64,
}

fn ratio(part: Option<u64>, whole: Option<u64>) -> Option<f64> {
    Some(part? as f64 / whole.filter(|&whole| whole > 0)? as f64)
}

impl From<&CountedLaunch> for Measured {
    fn from(launch: &CountedLaunch) -> Self {
        Self { counts: launch.counts, launches: 1, duration: launch.duration }
    }
}

impl Measured {
    pub fn plus(self, other: Self) -> Self {
        Self {
            counts: self.counts.plus(other.counts),
            launches: self.launches + other.launches,
            duration: self.duration.saturating_add(other.duration),
        }
    }

    fn sum(&self, counters: &[Counter]) -> Option<u64> {
        counters
            .iter()
            .try_fold(0u64, |sum, &counter| Some(sum.saturating_add(self.counts[counter]?)))
    }

    fn bytes(&self, sectors: [Counter; 2]) -> [u64; 2] {
        sectors.map(|counter| self.counts[counter].unwrap_or(0).saturating_mul(SECTOR))
    }

    /// Bytes loaded and stored, as in the next two.
    pub fn system(&self) -> [u64; 2] {
        self.bytes([Counter::SystemLoads, Counter::SystemStores])
    }

    fn device(&self) -> [u64; 2] {
        self.bytes([Counter::DeviceLoads, Counter::DeviceStores])
    }

    pub fn dram(&self) -> Option<[u64; 2]> {
        Some([self.counts[Counter::DramRead]?, self.counts[Counter::DramWritten]?])
    }

    /// Where hits are not counted, they are the loads that did not reach the memory.
    pub fn l2_hit_rate(&self) -> Option<f64> {
        let counts = &self.counts;
        let by_bytes = || Some(1.0 - ratio(counts[Counter::DramRead], Some(self.device()[0]))?);
        let rate = ratio(counts[Counter::DeviceLoadHits], counts[Counter::DeviceLoadRequests]);
        Some(rate.or_else(by_bytes)?.clamp(0.0, 1.0))
    }

    /// Loads by other means than a warp's, such as textures, can leave no sound figure.
    fn sectors_per_warp(&self) -> Option<f64> {
        let sectors = self.sum(&[Counter::SystemLoads, Counter::DeviceLoads]);
        ratio(sectors, self.counts[Counter::WarpLoads]).filter(|&sectors| sectors <= 1.05 * WARP[1])
    }

    fn sectors_per_request(&self) -> (Option<f64>, Request) {
        use Counter::*;
        match self.sum(&[SystemRequests, DeviceLoadRequests]) {
            None => (self.sectors_per_warp(), Request::Warp),
            requests => {
                (ratio(self.sum(&[SystemLoads, SystemStores, DeviceLoads]), requests), Request::L2)
            }
        }
    }

    /// The share of a line that a request uses, if that is little.
    fn scattering(&self, sectors: &[Counter], requests: Counter) -> Option<f64> {
        let by_warp = || (self.sectors_per_warp()? > 1.05 * WARP[0]).then_some(1.0);
        let sectors = match self.counts[requests] {
            None => by_warp(),
            requests => ratio(self.sum(sectors), requests),
        };
        Some(sectors?.max(1.0) / LINE).filter(|&used| used < SCATTERED)
    }

    pub fn system_scattering(&self) -> Option<f64> {
        self.scattering(&[Counter::SystemLoads, Counter::SystemStores], Counter::SystemRequests)
    }

    pub fn device_scattering(&self) -> Option<f64> {
        self.scattering(&[Counter::DeviceLoads], Counter::DeviceLoadRequests)
    }
}

impl Bandwidths {
    pub fn of(trace: &Trace, link: Ceiling) -> Self {
        let gpus = trace.machine.iter().flat_map(|machine| &machine.gpus);
        let rates = gpus.filter_map(|gpu| Some(gpu.memory_bus?.rate().0));
        Self {
            system: link.rate,
            is_link_measured: link.basis == Basis::Measured,
            device: rates.reduce(f64::max).filter(|&rate| rate > 0.0).map(Rate),
        }
    }

    /// What a launch would save if all that it reaches across the link were on the GPU.
    pub fn saving_if_resident(self, launch: &CountedLaunch) -> i64 {
        let (measured, time) = (Measured::from(launch), launch.duration as f64);
        let [loaded, stored] = measured.system().map(|bytes| bytes as f64);
        if self.is_link_measured && loaded > CACHED * self.system.0 * time {
            return 0;
        }
        // The link carries both ways at once, and a small request takes about the time of a full one.
        let rate = KERNEL_SHARE * self.system.0 * measured.system_scattering().unwrap_or(1.0);
        let pcie_time = (loaded.max(stored) / rate).min(time);
        let on_device: f64 =
            measured.dram().unwrap_or_default().map(|bytes| bytes as f64).iter().sum();
        let least = self.device.map_or(0.0, |rate| (loaded + stored + on_device) / rate.0);
        if pcie_time < MIN_PCIE_SHARE * time {
            0
        } else {
            pcie_time.min(time - least).max(0.0) as i64
        }
    }

    /// A kernel that waits for the link is not computing. Gives the time that was moved.
    pub fn reclassify_zero_copy_time(self, trace: &Trace, device: &mut Device) -> i64 {
        let launches = trace.counted.iter().flatten().filter(|launch| launch.device == device.id);
        let pcie_time =
            launches.map(|launch| self.saving_if_resident(launch)).fold(0, i64::saturating_add);
        let pcie_time = pcie_time.min(device.split.compute_ns);
        device.split.compute_ns -= pcie_time;
        device.split.transfer_ns += pcie_time;
        pcie_time
    }

    pub fn traffic(self, name: &str, measured: Measured) -> KernelTraffic {
        let traffic = |[loaded_bytes, stored_bytes]: [u64; 2], rate: Option<Rate>| {
            let (bytes, time) = (loaded_bytes.saturating_add(stored_bytes), measured.duration);
            let share = |bytes: u64| {
                rate.filter(|_| time > 0).map(|rate| bytes as f64 / time as f64 / rate.0)
            };
            let [loaded_share, stored_share, share] =
                [loaded_bytes, stored_bytes, bytes].map(share);
            Traffic { loaded_bytes, stored_bytes, bytes, loaded_share, stored_share, share }
        };
        let (sectors_per_request, request) = measured.sectors_per_request();
        KernelTraffic {
            name: name.to_owned(),
            launches: measured.launches,
            dur_ns: measured.duration,
            system: traffic(measured.system(), Some(self.system)),
            device: traffic(measured.device(), self.device),
            dram: measured.dram().map(|bytes| traffic(bytes, self.device)),
            l2_hit_rate: measured.l2_hit_rate(),
            sectors_per_request,
            request,
        }
    }
}

impl Buffers {
    pub fn of(trace: &Trace, bandwidths: Bandwidths) -> Option<Self> {
        let (launches, mut by_name) = (trace.counted.as_ref()?, BTreeMap::<_, Measured>::new());
        for launch in launches {
            let one = Measured::from(launch);
            by_name.entry(launch.name).and_modify(|sum| *sum = sum.plus(one)).or_insert(one);
        }
        let nothing = Measured { counts: Counts::default(), launches: 0, duration: 0 };
        let total = by_name.values().copied().reduce(Measured::plus).unwrap_or(nothing);
        let mut kernels: Vec<_> = by_name
            .into_iter()
            .map(|(name, sum)| bandwidths.traffic(trace.name(name), sum))
            .collect();
        kernels.sort_by_key(|kernel| Reverse(kernel.dur_ns));
        let all = trace.activities.iter().filter(|activity| activity.is_kernel()).count() as u64;
        let counted = launches.iter().map(|launch| u64::from(launch.kernels)).sum();
        Some(Self {
            bandwidths,
            uncounted_kernels: all.saturating_sub(counted),
            total: bandwidths.traffic("all", total),
            kernels,
        })
    }
}
