//! `nvidia-smi -q`. Pasting can lose its indentation, so a value belongs to the last title seen.

use std::collections::BTreeMap;

use busway_data::{
    Bytes, Link, hardware,
    machine::{Counter, DriverView, Gpu, Load, pci_address},
};

#[derive(Default)]
pub struct Dump {
    pub gpus: BTreeMap<String, Gpu>,
    pub driver: Option<String>,
    pub is_virtual: bool,
    current: Option<String>,
    title: String,
    is_saving_power: bool,
    /// The best and the current generation, which come before the widths.
    generations: [Option<u8>; 2],
}

impl Dump {
    /// Takes a line with single spaces and no indentation.
    pub fn read_line(&mut self, line: &str) {
        if let Some(address) = line.strip_prefix("GPU ").and_then(pci_address) {
            self.gpus
                .entry(address.clone())
                .or_insert_with(|| Gpu { address: Some(address.clone()), ..Gpu::default() });
            (self.current, self.generations, self.is_saving_power) =
                (Some(address), [None; 2], false);
        } else if let Some((key, value)) = line.split_once(" : ") {
            self.read_value(key, value);
        } else if !line.is_empty() {
            line.clone_into(&mut self.title);
        }
    }

    fn read_value(&mut self, key: &str, value: &str) {
        if key == "Driver Version" && value.starts_with(|c: char| c.is_ascii_digit()) {
            self.driver = Some(value.to_owned());
        }
        let Some(gpu) = self.current.as_ref().and_then(|address| self.gpus.get_mut(address)) else {
            return;
        };
        let number = value.split([' ', 'x']).next().and_then(|digits| digits.parse::<u64>().ok());
        let small = number.and_then(|number| u8::try_from(number).ok());
        let link = |generation: Option<u8>| Link::new(generation?, small?);
        let mut view = gpu.driver_view.unwrap_or_default();
        match (self.title.as_str(), key) {
            (_, "Product Name") if gpu.name.is_none() => gpu.name = Some(value.to_owned()),
            (_, "Virtualization Mode" | "Virtualization mode") => {
                self.is_virtual |= ["Pass-Through", "VGPU"].contains(&value)
            }
            (_, "GPU C2C Mode") => gpu.shares_host_memory = value == "Enabled",
            (_, "Replays Since Reset" | "Replays since reset") => {
                gpu.replays = number.map(|total| Counter { total, rise: 0 })
            }
            ("PCIe Generation", "Max") => {
                self.generations[0] = small;
                // A paste made with grep may lack the widths that follow.
                let card = gpu.name.as_deref().and_then(hardware::card);
                view.best = small
                    .zip(card)
                    .and_then(|(generation, card)| Link::new(generation, card.1.width()));
            }
            ("PCIe Generation", "Current") => self.generations[1] = small,
            ("PCIe Generation", "Device Max") => view.card_generation = small,
            ("Link Width", "Max") => view.best = link(self.generations[0]),
            ("Link Width", "Current") => view.state = link(self.generations[1]),
            ("FB Memory Usage", "Total") => gpu.memory = value.parse::<Bytes>().ok(),
            ("Utilization", "Gpu" | "GPU") if number >= Some(Load::WORKING_PERCENT.into()) => {
                gpu.load = Load::Working
            }
            // A desktop can keep a GPU busy in a power state that slows its link.
            (_, "Performance State") => self.is_saving_power = !["P0", "P1", "P2"].contains(&value),
            _ => {}
        }
        if self.is_saving_power {
            gpu.load = Load::Idle;
        }
        gpu.driver_view = Some(view).filter(|view| *view != DriverView::default());
    }
}
