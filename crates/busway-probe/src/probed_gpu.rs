//! One GPU while it is probed, and the reading of its PCIe link.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use busway::{
    cuda::{Device, sys::CUdevice_attribute},
    host::NumaNode,
};
use busway_data::{
    Bytes, MemoryBus, Transfers,
    machine::{Counter, Gpu, Load},
};
use nvml_wrapper::Nvml;

use crate::{error::Error, nvml::NvmlDevice, sysfs};

/// How long a link may take to leave its power-saving state.
const TRAINING_TIME: Duration = Duration::from_millis(600);

pub fn find_in_nvml(nvml: &Nvml, device: Device) -> Option<NvmlDevice<'_>> {
    NvmlDevice::find(nvml, &device.uuid().ok()?, device.pci_address().ok())
}

/// A GPU, and the means to read its link.
pub struct ProbedGpu<'a> {
    pub gpu: Gpu,
    pub device: Device,
    pub node: Option<NumaNode>,
    address: String,
    sysfs: &'a Path,
    nvml_device: Option<NvmlDevice<'a>>,
    pub read_at: Instant,
}

impl<'a> ProbedGpu<'a> {
    pub fn new(
        index: usize,
        device: Device,
        nvml: Option<&'a Nvml>,
        sysfs: &'a Path,
    ) -> Result<Self, Error> {
        let address = device.pci_address()?;
        let nvml_device = nvml.and_then(|nvml| find_in_nvml(nvml, device));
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
            load: nvml_device.as_ref().map_or(Load::Idle, NvmlDevice::load),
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
        let mut probed =
            Self { gpu, device, node, address, sysfs, nvml_device, read_at: Instant::now() };
        probed.read_link();
        Ok(probed)
    }

    fn read_link(&mut self) {
        self.gpu.path = sysfs::path(self.sysfs, &self.address);
        self.gpu.driver_view = self.nvml_device.as_ref().map(NvmlDevice::view);
        self.gpu.replays = self
            .nvml_device
            .as_ref()
            .and_then(NvmlDevice::replays)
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
    pub fn finish(mut self) -> Gpu {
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
