//! Makes a `Machine` of this one: reads it, loads its links, and reads it again.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use busway::{
    cuda::{Device, sys::CUdevice_attribute},
    host::{Cpus, NumaNode},
};
use busway_data::{
    Bytes, MemoryBus, Transfers,
    machine::{Counter, Gpu, Load, Machine},
};
use nvml_wrapper::Nvml;

use crate::{Error, Plan, bench, host, nvml::Sensors, sysfs};

/// How long a link may take to leave its power-saving state.
const TRAINING_TIME: Duration = Duration::from_millis(600);
/// How long the counters of a GPU that works for others are watched.
const WATCHING_TIME: Duration = Duration::from_secs(1);

/// Told of each case as it starts: how many are done, of how many, and its name.
pub type Progress<'a> = &'a dyn Fn(usize, usize, &str);

pub struct Probe<'a> {
    pub gpus: &'a [usize],
    pub plan: Plan,
    /// Whether to load a GPU that another program is using.
    pub loads_busy: bool,
    /// `/`, or a copy of its `proc` and `sys`.
    pub root: &'a Path,
    pub progress: Progress<'a>,
}

pub fn probe(probe: &Probe<'_>) -> Result<Machine, Error> {
    // Before this thread is moved near any GPU.
    Cpus::at_start();
    let devices =
        probe.gpus.iter().map(|&index| Device::get(index)).collect::<Result<Vec<_>, _>>()?;
    let nvml = Nvml::init().ok();
    let sysfs = probe.root.join("sys");
    let card = |(&index, device)| Card::new(index, device, nvml.as_ref(), &sysfs);
    let mut cards = probe.gpus.iter().zip(devices).map(card).collect::<Result<Vec<_>, _>>()?;

    let mut machine = Machine { host: host::describe(probe.root), ..Machine::default() };
    machine.host.driver = nvml.as_ref().and_then(|nvml| nvml.sys_driver_version().ok());
    if !probe.plan.cases.is_empty() {
        bench::run(probe, &mut cards, &mut machine);
    }
    let others_work = cards.iter().filter(|card| card.gpu.load == Load::Working);
    thread::sleep(
        others_work
            .map(|card| WATCHING_TIME.saturating_sub(card.read_at.elapsed()))
            .max()
            .unwrap_or_default(),
    );
    machine.gpus = cards.into_iter().map(Card::finish).collect();
    Ok(machine)
}

/// A GPU, and the means to read its link.
pub struct Card<'a> {
    pub gpu: Gpu,
    pub device: Device,
    pub node: Option<NumaNode>,
    address: String,
    sysfs: &'a Path,
    sensors: Option<Sensors<'a>>,
    read_at: Instant,
}

impl<'a> Card<'a> {
    fn new(
        index: usize,
        device: Device,
        nvml: Option<&'a Nvml>,
        sysfs: &'a Path,
    ) -> Result<Self, Error> {
        let address = device.pci_address()?;
        let sensors = nvml.and_then(|nvml| Sensors::of(nvml, device));
        let node = NumaNode::of_pci_device(sysfs, &address);
        let attribute = |attribute| {
            device
                .attribute(attribute)
                .ok()
                .and_then(|value| u32::try_from(value).ok())
                .filter(|&value| value > 0)
        };
        let kilohertz = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
        let bits = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
        let gpu = Gpu {
            index,
            address: Some(address.clone()),
            name: Some(device.name()?),
            load: sensors.as_ref().map_or(Load::Idle, Sensors::load),
            numa_node: node.map(|node| node.id),
            iommu: sysfs::iommu(sysfs, &address),
            memory: device.memory().ok().map(|bytes| Bytes(bytes as u64)),
            memory_bus: kilohertz.zip(bits).map(|(kilohertz, bits)| MemoryBus {
                transfers: Transfers::at_megahertz(f64::from(kilohertz) / 1e3),
                bits,
            }),
            shares_host_memory: device.shares_host_memory()?,
            ..Gpu::default()
        };
        let mut card = Self { gpu, device, node, address, sysfs, sensors, read_at: Instant::now() };
        card.read_link();
        Ok(card)
    }

    fn read_link(&mut self) {
        self.gpu.path = sysfs::path(self.sysfs, &self.address);
        self.gpu.driver_view = self.sensors.as_ref().map(Sensors::view);
        self.gpu.replays = self
            .sensors
            .as_ref()
            .and_then(Sensors::replays)
            .map(|total| Counter { total, rise: 0 });
        self.read_at = Instant::now();
    }

    /// Call while copies run. Errors are counted from here, since training itself causes a few.
    pub fn read_link_under_load(&mut self) {
        let deadline = Instant::now() + TRAINING_TIME;
        loop {
            thread::sleep(Duration::from_millis(20));
            self.read_link();
            let by_driver = self.gpu.driver_view.and_then(|view| view.state.zip(view.best));
            let by_sysfs = || self.gpu.path.last().and_then(|port| port.state.zip(port.capability));
            if by_driver.or_else(by_sysfs).is_none_or(|(state, best)| state.is_at_least(best))
                || self.read_at > deadline
            {
                break;
            }
        }
        self.gpu.load = if self.gpu.load == Load::Idle { Load::Probed } else { Load::ProbedShared };
    }

    /// Keeps the links as they were read, and adds how far the counters have risen since.
    fn finish(mut self) -> Gpu {
        let (mut gpu, since) = (self.gpu.clone(), self.read_at);
        self.read_link();
        let advance = |counter: &mut Option<Counter>, now: Option<Counter>| {
            if let Some((counter, now)) = counter.as_mut().zip(now) {
                *counter =
                    Counter { total: now.total, rise: now.total.saturating_sub(counter.total) };
            }
        };
        for (port, now) in gpu.path.iter_mut().zip(self.gpu.path) {
            advance(&mut port.corrected_errors, now.corrected_errors);
            advance(&mut port.uncorrected_errors, now.uncorrected_errors);
        }
        advance(&mut gpu.replays, self.gpu.replays);
        Gpu { watched: since.elapsed().into(), ..gpu }
    }
}
