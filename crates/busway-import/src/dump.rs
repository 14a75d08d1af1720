//! Text that holds the output of lspci and nvidia-smi, or bug reports, of one machine or several.

use std::collections::{BTreeMap, BTreeSet};

use busway_data::machine::{Gpu, Machine, Port};

use crate::{
    kernel_log::{self, Failure},
    lspci, nvidia_smi,
};

const REPORT_START: &str = "Start of NVIDIA bug report log file";
const REPORT_END: &str = "End of NVIDIA bug report log file";

/// The failures in the kernel's log, each with its GPU's address.
type Failures = BTreeSet<(String, Failure)>;

/// A bug report, or the text between two.
#[derive(Default)]
struct Section {
    pci: lspci::Dump,
    smi: nvidia_smi::Dump,
    failures: Failures,
    has_start: bool,
    has_end: bool,
}

pub fn is_dump(text: &str) -> bool {
    let starts_dump = |line: String| {
        lspci::header(&line).is_some()
            || nvidia_smi::is_header(&line)
            || line.contains(REPORT_START)
    };
    lines(text).any(starts_dump)
}

pub fn read(text: &str) -> Vec<Machine> {
    let (mut sections, mut section) = (Vec::new(), Section::default());
    for line in lines(text) {
        if line.contains(REPORT_START) {
            sections.push(std::mem::take(&mut section));
            section.has_start = true;
        }
        section.pci.read_line(&line);
        section.smi.read_line(&line);
        section.failures.extend(kernel_log::failure(&line));
        if line.contains(REPORT_END) {
            section.has_end = true;
            sections.push(std::mem::take(&mut section));
        }
    }
    sections.push(section);

    let (mut machines, mut unclaimed) = (Vec::new(), BTreeSet::new());
    for mut section in sections {
        let failures = std::mem::take(&mut section.failures);
        let mut found = section.into_machines();
        found.iter_mut().for_each(|machine| mark_failures(machine, &failures));
        if found.is_empty() {
            unclaimed.extend(failures);
        }
        machines.extend(found);
    }
    // A kernel's log may be pasted before or after a bug report.
    machines.iter_mut().for_each(|machine| mark_failures(machine, &unclaimed));
    machines
}

/// Lines without what terminals, mail and forums add: colours, quoting and changed spaces.
fn lines(text: &str) -> impl Iterator<Item = String> {
    text.lines().flat_map(|line| line.split('\r')).map(|line| {
        let uncoloured =
            line.contains('\x1b').then(|| strip_ansi_escapes::strip_str(line.replace('\t', " ")));
        let words = uncoloured.as_deref().unwrap_or(line).split_whitespace();
        let mut line =
            words.skip_while(|word| word.chars().all(|c| c == '>')).collect::<Vec<_>>().join(" ");
        line.retain(|c| !"`\u{feff}".contains(c));
        line
    })
}

impl Section {
    fn into_machines(self) -> Vec<Machine> {
        // A bug report lists one machine's devices several times, in more or less detail.
        let is_whole_report = self.has_start && self.has_end;
        let cpu = self.pci.cpu.clone();
        let mut machines = self.pci.into_machines(is_whole_report);
        let mut unpaired = Vec::new();
        // Both tools' dumps are assumed to list the machines in the same order.
        for (place, by_driver) in self.smi.into_machines(is_whole_report).into_iter().enumerate() {
            match machines.get_mut(place) {
                Some(machine) if is_whole_report || could_be_same_machine(machine, &by_driver) => {
                    merge(machine, by_driver);
                }
                _ => unpaired.push(by_driver),
            }
        }
        machines.extend(unpaired);
        if self.has_start != self.has_end {
            if machines.is_empty() {
                machines.push(Machine::default());
            }
            let lost = if self.has_start { "end" } else { "start" };
            for machine in &mut machines {
                machine.add_omission(format!("The bug report lacks its {lost}."));
            }
        }
        for machine in &mut machines {
            machine.host.cpu.clone_from(&cpu);
            machine.gpus.sort_by(|a, b| a.address.cmp(&b.address));
            machine.gpus.iter_mut().enumerate().for_each(|(index, gpu)| gpu.index = index);
        }
        machines
    }
}

fn by_address(gpus: &[Gpu]) -> BTreeMap<&Option<String>, &Gpu> {
    gpus.iter().map(|gpu| (&gpu.address, gpu)).collect()
}

/// Whether nothing that lspci shows contradicts nvidia-smi.
fn could_be_same_machine(by_pci: &Machine, by_driver: &Machine) -> bool {
    let listed = by_address(&by_pci.gpus);
    let overlaps = by_driver.gpus.iter().any(|gpu| listed.contains_key(&gpu.address));
    let is_partial = listed.is_empty() || (overlaps && by_pci.omissions().next().is_some());
    by_driver.gpus.iter().all(|gpu| {
        listed.get(&gpu.address).map_or(is_partial, |listed| could_be_same_gpu(listed, gpu))
    })
}

fn could_be_same_gpu(by_pci: &Gpu, by_driver: &Gpu) -> bool {
    let Some(port) = by_pci.path.last() else { return true };
    // The two tools word a model differently, but agree on its number.
    let model = by_pci.name.as_deref().and_then(|name| Some(name.split_once('[')?.1));
    let number = by_driver.name.as_deref().and_then(|name| {
        name.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())
    });
    // Only a link that is slowed to save power changes its width.
    let states = port.state.zip(by_driver.driver_view.and_then(|view| view.state));
    port.vendor.is_none_or(|vendor| vendor == Port::NVIDIA)
        && model.zip(number).is_none_or(|(model, number)| model.contains(number))
        && states
            .is_none_or(|(a, b)| a.width() == b.width() || a.generation().min(b.generation()) < 3)
}

/// lspci knows the path, and nvidia-smi the name and the load.
fn merge(machine: &mut Machine, by_driver: Machine) {
    let is_whole = by_driver.omissions().next().is_none();
    machine.host.driver = by_driver.host.driver;
    machine.host.is_virtual |= by_driver.host.is_virtual;
    machine.failures.extend(by_driver.failures);
    let mut unmatched: BTreeMap<_, _> =
        machine.gpus.drain(..).map(|gpu| (gpu.address.clone(), gpu)).collect();
    for gpu in by_driver.gpus {
        let Gpu { path, numa_node, name, .. } = unmatched.remove(&gpu.address).unwrap_or_default();
        machine.gpus.push(Gpu { path, numa_node, name: gpu.name.or(name), ..gpu });
    }
    for gpu in unmatched.into_values() {
        let port = gpu.path.last().filter(|port| is_whole && port.vendor == Some(Port::NVIDIA));
        if let Some(Port { address, .. }) = port {
            machine.add_omission(format!("nvidia-smi does not list the GPU at {address}."));
        }
        machine.gpus.push(gpu);
    }
}

fn mark_failures(machine: &mut Machine, failures: &Failures) {
    let places = machine.gpus.iter().enumerate();
    let places =
        BTreeMap::from_iter(places.filter_map(|(at, gpu)| Some((gpu.address.clone()?, at))));
    for (address, failure) in failures {
        match (places.get(address).map(|&at| &mut machine.gpus[at]), failure) {
            (Some(gpu), Failure::FellOffTheBus) => gpu.fell_off_the_bus = true,
            // The log may be old, and nvidia-smi reads only a GPU that has started.
            (Some(gpu), Failure::DidNotStart) => gpu.did_not_start = gpu.driver_view.is_none(),
            (None, failure) => {
                let what = match failure {
                    Failure::FellOffTheBus => "fell off the bus",
                    Failure::DidNotStart => "could not be started",
                };
                machine.add_omission(format!(
                    "The log says that a GPU at {address} {what}, and it is not listed."
                ));
            }
        }
    }
}
