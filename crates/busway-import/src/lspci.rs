//! `lspci -vv`, with or without `-D`, `-n`, `-nn`, `-PP` or `-x`.

use std::collections::BTreeMap;

use busway_data::{
    Link,
    machine::{Gpu, Host, Machine, Port, pci_address},
};

const VENDOR_NAMES: [(&str, u16); 3] =
    [("NVIDIA", Port::NVIDIA), ("AMD/ATI", Port::AMD), ("Intel", Port::INTEL)];
const DISPLAY_CLASSES: [&str; 6] =
    ["VGA compatible", "3D controller", "Display controller", "0300", "0302", "0380"];
const ACCELERATOR_CLASSES: [&str; 2] = ["Processing accelerators", "1200"];

/// Management controllers and emulated cards, by name or by vendor.
const NOT_GPUS: [&str; 22] = [
    "aspeed",
    "1a03:",
    "matrox",
    "102b:",
    "cirrus",
    "1013:",
    "vmware",
    "15ad:",
    "red hat",
    "1b36:",
    "1af4:",
    "1234:",
    "microsoft",
    "1414:",
    "amazon",
    "1d0f:",
    "innotek",
    "80ee:",
    "ibmc",
    "19e5:",
    "silicon motion",
    "es1000",
];
const HYPERVISORS: [&str; 8] =
    ["qemu", "vmware", "xensource", "440fx", "hyper-v", "virtualbox", "1af4:1100", "15ad:"];
const EXTERNAL: [&str; 3] = ["thunderbolt", "usb4", "asm246"];

/// Status bits that mean damage on the wire. The rest are set by ordinary probing.
const WIRE_ERRORS: [&str; 9] =
    ["RxErr", "BadTLP", "BadDLLP", "Rollover", "Timeout", "DLP", "SDES", "MalfTLP", "ECRC"];

/// No real path is deeper, and a loop of bridges must end.
const MAX_DEPTH: usize = 32;

#[derive(Default)]
struct Device {
    port: Port,
    class: String,
    /// The rest of the first line, in lower case.
    description: String,
    secondary_bus: Option<String>,
    /// `None` where the dump does not say.
    is_root: Option<bool>,
    best_generation: Option<u8>,
    numa_node: Option<usize>,
}

#[derive(Default)]
pub struct Dump {
    /// A bug report lists a device several times, in more or less detail, so entries are added to.
    devices: BTreeMap<String, Device>,
    current: Option<String>,
    host: Host,
}

impl Dump {
    pub fn is_empty(&self) -> bool {
        self.devices.is_empty()
    }

    /// Takes a line with single spaces and no indentation.
    pub fn read_line(&mut self, line: &str) {
        let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
        if let Some((address, (class, description))) =
            header_address(first).zip(rest.split_once(": "))
        {
            let device = self.devices.entry(address.clone()).or_default();
            device.read_header(&address, class, description);
            self.host.is_virtual |= mentions(&device.description, &HYPERVISORS);
            self.current = Some(address);
        } else if first == "Subsystem:" {
            self.host.is_virtual |= mentions(&rest.to_lowercase(), &HYPERVISORS);
        } else if let Some(cpu) = line.strip_prefix("model name : ") {
            self.host.cpu = Some(cpu.to_owned());
        } else if let Some(device) =
            self.current.as_ref().and_then(|address| self.devices.get_mut(address))
        {
            device.read_detail(first, rest);
        }
    }

    pub fn into_machine(self) -> Machine {
        let bridges: BTreeMap<_, _> = self
            .devices
            .values()
            .filter_map(|device| Some((device.secondary_bus.as_deref()?, device)))
            .collect();
        let gpu = |device| {
            let parent = |device: &&Device| bridges.get(bus_of(&device.port.address)).copied();
            let mut path: Vec<&Device> =
                std::iter::successors(Some(device), parent).take(MAX_DEPTH).collect();
            path.reverse();
            (!is_integrated(&path)).then(|| Gpu {
                address: Some(device.port.address.clone()),
                name: device.port.name.clone(),
                numa_node: device.numa_node,
                path: path.iter().map(|device| device.to_port()).collect(),
                ..Gpu::default()
            })
        };
        let gpus = self.devices.values().filter(|device| device.is_gpu()).filter_map(gpu).collect();
        Machine { host: self.host.clone(), gpus, ..Machine::default() }
    }
}

impl Device {
    fn read_header(&mut self, address: &str, class: &str, description: &str) {
        self.class = class.to_owned();
        self.description = description.to_lowercase();
        let name = [" (rev ", " (prog-if "]
            .iter()
            .fold(description, |name, tail| name.split(tail).next().unwrap_or(name));
        let (name, ids) = name
            .rsplit_once(' ')
            .filter(|(_, ids)| vendor_in(ids).is_some())
            .unwrap_or((name, name));
        let by_name =
            || VENDOR_NAMES.iter().find(|vendor| name.contains(vendor.0)).map(|vendor| vendor.1);
        self.port.address = address.to_owned();
        self.port.vendor = vendor_in(ids).or_else(by_name);
        self.port.is_silent = description.contains("(rev ff)");
        self.port.name = Some(name.to_owned());
        self.port.is_external = mentions(&self.description, &EXTERNAL);
    }

    fn read_detail(&mut self, key: &str, rest: &str) {
        let port = &mut self.port;
        match key {
            "Bus:" => {
                let domain = port.address.split(':').next().unwrap_or_default();
                // An unconfigured bridge says 00.
                let secondary = after(rest, "secondary=").filter(|&bus| bus != "00");
                self.secondary_bus = secondary.map(|bus| format!("{domain}:{bus}"));
            }
            "Capabilities:" if rest.contains("access denied") => port.was_denied = true,
            "Capabilities:" if rest.contains(" Express (v") => {
                self.is_root = Some(rest.contains("Root Port"))
            }
            "LnkCap:" => port.capability = link_in(rest),
            "LnkSta:" => port.state = link_in(rest),
            "LnkCap2:" => {
                self.best_generation = after(rest, "Speeds: ")
                    .and_then(|speeds| generation_in(speeds.rsplit('-').next()?))
            }
            "LnkCtl2:" => port.target_generation = after(rest, "Speed: ").and_then(generation_in),
            "MaxPayload" => port.max_payload = after(rest, "").and_then(|bytes| bytes.parse().ok()),
            "ACSCtl:" => port.redirects_peers = Some(rest.contains("ReqRedir+")),
            "NUMA" => self.numa_node = after(rest, "node: ").and_then(|node| node.parse().ok()),
            "CESta:" | "UESta:" => {
                for flag in rest.split(' ').filter_map(|flag| flag.strip_suffix('+')) {
                    if WIRE_ERRORS.contains(&flag)
                        && !port.error_flags.iter().any(|known| known == flag)
                    {
                        port.error_flags.push(flag.to_owned());
                    }
                }
            }
            _ => {}
        }
    }

    fn is_gpu(&self) -> bool {
        let is_in = |classes: &[&str]| classes.iter().any(|class| self.class.starts_with(class));
        let is_accelerator = is_in(&ACCELERATOR_CLASSES)
            && matches!(self.port.vendor, Some(Port::AMD | Port::NVIDIA));
        (is_in(&DISPLAY_CLASSES) || is_accelerator)
            && self.port.address.ends_with(".0")
            && !mentions(&self.description, &NOT_GPUS)
    }

    fn to_port(&self) -> Port {
        let mut port = self.port.clone();
        port.is_root = self
            .is_root
            .unwrap_or(self.secondary_bus.is_some() && bus_of(&port.address).ends_with(":00"));
        port.was_denied &= port.capability.is_none();
        // NVIDIA's `LnkCap` can drop to the slot's speed.
        if let (Some(link), Some(best), Some(Port::NVIDIA)) =
            (port.capability, self.best_generation, port.vendor)
        {
            port.capability = Link::new(link.generation().max(best), link.width());
        }
        port
    }
}

/// Intel's sit at 00:02.0, and AMD's at 00:01.0 or behind the processor's internal bridge.
fn is_integrated(path: &[&Device]) -> bool {
    match path {
        [gpu] => matches!(
            (gpu.port.vendor, gpu.port.address.as_str()),
            (Some(Port::INTEL), "0000:00:02.0") | (Some(Port::AMD), "0000:00:01.0")
        ),
        [bridge, gpu] => {
            gpu.port.vendor == Some(Port::AMD) && bridge.port.address == "0000:00:08.1"
        }
        _ => false,
    }
}

/// With `-PP` the address follows those of its bridges, and only the first has the domain.
fn header_address(word: &str) -> Option<String> {
    let Some((first, rest)) = word.split_once('/') else { return pci_address(word) };
    let first = pci_address(first)?;
    pci_address(&format!("{}:{}", first.split(':').next()?, rest.rsplit('/').next()?))
}

fn bus_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |parts| parts.0)
}

fn mentions(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| text.contains(word))
}

/// The word that follows a label.
fn after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.split_once(label)?.1.split([' ', ',']).next()
}

/// From `[10de:2204]`, or `10de:2204` with `-n`.
fn vendor_in(ids: &str) -> Option<u16> {
    let (vendor, device) = ids.trim_matches(['[', ']']).split_once(':')?;
    (vendor.len() == 4 && device.len() == 4).then(|| u16::from_str_radix(vendor, 16).ok())?
}

fn generation_in(speed: &str) -> Option<u8> {
    Link::generation_at(speed.strip_suffix("GT/s")?.parse().ok()?)
}

fn link_in(text: &str) -> Option<Link> {
    Link::new(generation_in(after(text, "Speed ")?)?, after(text, "Width x")?.parse().ok()?)
}
