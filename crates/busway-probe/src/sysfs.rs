//! A PCI device's path, links and error counters, as any user may read them.

use std::{fs, path::Path};

use busway_data::{
    Link,
    machine::{Counter, Iommu, Port, pci_address},
};

/// The ports from the root down to the device.
pub fn path(sysfs: &Path, address: &str) -> Vec<Port> {
    let Ok(device) = sysfs.join("bus/pci/devices").join(address).canonicalize() else {
        return Vec::new();
    };
    let mut ports: Vec<_> = device.ancestors().map_while(port).collect();
    ports.reverse();
    ports
}

fn port(dir: &Path) -> Option<Port> {
    let address = pci_address(dir.file_name()?.to_str()?)?;
    let read = |name: &str| Some(fs::read_to_string(dir.join(name)).ok()?.trim().to_owned());
    let link = |which: &str| {
        let gigatransfers =
            read(&format!("{which}_link_speed"))?.split(' ').next()?.parse().ok()?;
        Link::new(
            Link::generation_at(gigatransfers)?,
            read(&format!("{which}_link_width"))?.parse().ok()?,
        )
    };
    let total = |kind: &str| {
        let counts = read(&format!("aer_dev_{kind}"))?;
        counts
            .lines()
            .find(|line| line.starts_with("TOTAL_ERR"))?
            .rsplit(' ')
            .next()?
            .parse::<u64>()
            .ok()
    };
    let counter = |total| Counter { total, rise: 0 };
    let is_bridge = read("class").is_some_and(|class| class.starts_with("0x0604"));
    Some(Port {
        address,
        vendor: read("vendor").and_then(|id| u16::from_str_radix(id.strip_prefix("0x")?, 16).ok()),
        is_root: is_bridge && dir.parent()?.file_name()?.to_str()?.starts_with("pci"),
        is_external: read("removable").as_deref() == Some("removable"),
        capability: link("max"),
        state: link("current"),
        corrected_errors: total("correctable").map(counter),
        uncorrected_errors: total("nonfatal")
            .zip(total("fatal"))
            .map(|(nonfatal, fatal)| counter(nonfatal + fatal)),
        ..Port::default()
    })
}

pub fn iommu(sysfs: &Path, address: &str) -> Option<Iommu> {
    let device = sysfs.join("bus/pci/devices").join(address);
    match fs::read_to_string(device.join("iommu_group/type")) {
        Ok(kind) if kind.starts_with("DMA") => Some(Iommu::Translating),
        Ok(kind) => kind.starts_with("identity").then_some(Iommu::Passthrough),
        Err(_) => (device.exists() && !device.join("iommu_group").exists()).then_some(Iommu::Off),
    }
}
