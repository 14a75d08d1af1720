//! Describes this machine: reads its PCIe links, puts them under load, and reads them again.

use std::{thread, time::Duration};

use busway::{cuda::Device, host::Cpus};
use busway_data::machine::{Load, Machine};
use nvml_wrapper::Nvml;

use crate::{bench, error::Error, host, plan::Probe, probed_gpu::ProbedGpu};

/// How long the counters of a GPU that works for others are watched.
const WATCHING_TIME: Duration = Duration::from_secs(1);

pub fn gpu_count() -> Result<usize, Error> {
    Ok(Device::count()?)
}

/// The PCI address of each GPU, in CUDA's order.
pub fn gpu_addresses() -> Result<Vec<String>, Error> {
    (0..gpu_count()?).map(|index| Ok(Device::get(index)?.pci_address()?)).collect()
}

pub fn probe(probe: &Probe<'_>) -> Result<Machine, Error> {
    // Before this thread is moved near any GPU.
    Cpus::at_start();
    let devices =
        probe.gpus.iter().map(|&index| Device::get(index)).collect::<Result<Vec<_>, _>>()?;
    let nvml = Nvml::init().ok();
    let sysfs = probe.root.join("sys");
    let probed = |(&index, device)| ProbedGpu::new(index, device, nvml.as_ref(), &sysfs);
    let mut probed_gpus =
        probe.gpus.iter().zip(devices).map(probed).collect::<Result<Vec<_>, _>>()?;

    let mut machine = Machine { host: host::describe(probe.root), ..Machine::default() };
    machine.host.driver = nvml.as_ref().and_then(|nvml| nvml.sys_driver_version().ok());
    if !probe.plan.cases.is_empty() {
        bench::run(probe, &mut probed_gpus, &mut machine);
    }
    let others_work = probed_gpus.iter().filter(|probed| probed.gpu.load == Load::Working);
    thread::sleep(
        others_work
            .map(|probed| WATCHING_TIME.saturating_sub(probed.read_at.elapsed()))
            .max()
            .unwrap_or_default(),
    );
    machine.gpus = probed_gpus.into_iter().map(ProbedGpu::finish).collect();
    Ok(machine)
}
