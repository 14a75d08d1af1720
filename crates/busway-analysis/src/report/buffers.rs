//! What kernels load from and store to host (system) memory and device memory.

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

/// An L2 request covers at most one cache line, which is this many sectors.
const SECTORS_PER_LINE: f64 = 4.0;
/// The most sectors in a warp's load when it is coalesced, and when it is not.
const MAX_WARP_SECTORS: [f64; 2] = [16.0, 32.0];
/// Requests that use less than this share of a cache line count as uncoalesced.
const UNCOALESCED_SHARE: f64 = 0.5;
/// The share of pinned copy throughput that a kernel's zero-copy loads reach.
const ZERO_COPY_SHARE: f64 = 0.92;
/// Loads at this multiple of the PCIe bandwidth must have hit in L2.
const L2_HIT_RATIO: f64 = 2.0;
/// PCIe time below this share of a kernel's time can hide behind its other work.
const MIN_PCIE_SHARE: f64 = 0.25;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Buffers {
    #[serde(flatten)]
    pub bandwidths: Bandwidths,
    pub uncounted_kernels: u64,
    pub total: KernelTraffic,
    /// Launches are summed by kernel name, and the longest total comes first.
    pub kernels: Vec<KernelTraffic>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Bandwidths {
    /// The PCIe bandwidth in each direction.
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
    /// The part of `device` that missed L2 and reached DRAM.
    pub dram: Option<Traffic>,
    /// This counts only loads from device memory.
    pub l2_hit_rate: Option<f64>,
    pub sectors_per_request: Option<f64>,
    pub request: Request,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// A request to L2. Four sectors per request are best.
    L2,
    /// A warp's load, on a GPU that cannot count L2 requests. Over 16 sectors means uncoalesced.
    Warp,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Traffic {
    pub loaded_bytes: u64,
    pub stored_bytes: u64,
    pub bytes: u64,
    /// Each share is of the memory's bandwidth, over the kernels' duration.
    pub loaded_share: Option<f64>,
    pub stored_share: Option<f64>,
    pub share: Option<f64>,
}

/// The counters of one launch, or the sum of several.
#[derive(Clone, Copy)]
pub struct LaunchTotals {
    pub counts: Counts,
    pub launches: u64,
    pub duration: i64,
}

fn ratio(part: Option<u64>, whole: Option<u64>) -> Option<f64> {
    Some(part? as f64 / whole.filter(|&whole| whole > 0)? as f64)
}

impl From<&CountedLaunch> for LaunchTotals {
    fn from(launch: &CountedLaunch) -> Self {
        Self { counts: launch.counts, launches: 1, duration: launch.duration }
    }
}

impl LaunchTotals {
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

    /// This and the next two methods give the bytes loaded and the bytes stored.
    pub fn system(&self) -> [u64; 2] {
        self.bytes([Counter::SystemLoads, Counter::SystemStores])
    }

    fn device(&self) -> [u64; 2] {
        self.bytes([Counter::DeviceLoads, Counter::DeviceStores])
    }

    pub fn dram(&self) -> Option<[u64; 2]> {
        Some([self.counts[Counter::DramRead]?, self.counts[Counter::DramWritten]?])
    }

    /// Where hits are not counted, they are taken to be the loads that did not reach DRAM.
    pub fn l2_hit_rate(&self) -> Option<f64> {
        let counts = &self.counts;
        let by_bytes = || Some(1.0 - ratio(counts[Counter::DramRead], Some(self.device()[0]))?);
        let rate = ratio(counts[Counter::DeviceLoadHits], counts[Counter::DeviceLoadRequests]);
        Some(rate.or_else(by_bytes)?.clamp(0.0, 1.0))
    }

    /// Texture and other non-warp loads can inflate this ratio, so an impossible value is dropped.
    fn sectors_per_warp(&self) -> Option<f64> {
        let sectors = self.sum(&[Counter::SystemLoads, Counter::DeviceLoads]);
        ratio(sectors, self.counts[Counter::WarpLoads])
            .filter(|&sectors| sectors <= 1.05 * MAX_WARP_SECTORS[1])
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

    /// The share of a cache line that a request uses, if the requests are uncoalesced.
    fn line_usage(&self, sectors: &[Counter], requests: Counter) -> Option<f64> {
        let by_warp = || (self.sectors_per_warp()? > 1.05 * MAX_WARP_SECTORS[0]).then_some(1.0);
        let sectors = match self.counts[requests] {
            None => by_warp(),
            requests => ratio(self.sum(sectors), requests),
        };
        Some(sectors?.max(1.0) / SECTORS_PER_LINE).filter(|&used| used < UNCOALESCED_SHARE)
    }

    pub fn system_line_usage(&self) -> Option<f64> {
        self.line_usage(&[Counter::SystemLoads, Counter::SystemStores], Counter::SystemRequests)
    }

    pub fn device_line_usage(&self) -> Option<f64> {
        self.line_usage(&[Counter::DeviceLoads], Counter::DeviceLoadRequests)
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

    /// The time that a launch would save if the host memory it accesses were on the GPU.
    pub fn saving_if_resident(self, launch: &CountedLaunch) -> i64 {
        let (measured, time) = (LaunchTotals::from(launch), launch.duration as f64);
        let [loaded, stored] = measured.system().map(|bytes| bytes as f64);
        if self.is_link_measured && loaded > L2_HIT_RATIO * self.system.0 * time {
            return 0;
        }
        // PCIe is full duplex, and a small request takes about as long as a full one.
        let rate = ZERO_COPY_SHARE * self.system.0 * measured.system_line_usage().unwrap_or(1.0);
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

    /// Moves the time that kernels wait on PCIe from compute to transfers, and returns that time.
    pub fn reclassify_zero_copy_time(self, trace: &Trace, device: &mut Device) -> i64 {
        let launches = trace.counted.iter().flatten().filter(|launch| launch.device == device.id);
        let pcie_time =
            launches.map(|launch| self.saving_if_resident(launch)).fold(0, i64::saturating_add);
        let pcie_time = pcie_time.min(device.split.compute_ns);
        device.split.compute_ns -= pcie_time;
        device.split.transfer_ns += pcie_time;
        pcie_time
    }

    pub fn traffic(self, name: &str, measured: LaunchTotals) -> KernelTraffic {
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
        let (launches, mut by_name) = (trace.counted.as_ref()?, BTreeMap::<_, LaunchTotals>::new());
        for launch in launches {
            let one = LaunchTotals::from(launch);
            by_name.entry(launch.name).and_modify(|sum| *sum = sum.plus(one)).or_insert(one);
        }
        let nothing = LaunchTotals { counts: Counts::default(), launches: 0, duration: 0 };
        let total = by_name.values().copied().reduce(LaunchTotals::plus).unwrap_or(nothing);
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
