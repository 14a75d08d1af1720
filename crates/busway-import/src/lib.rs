//! Reads saved machines and other tools' output into busway's data, a file for each format.

#![forbid(unsafe_code)]

mod kernel_log;
mod lspci;
mod nvidia_smi;
mod saved;
pub mod trace;

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, BufRead, Read},
};

use busway_data::machine::{Gpu, Machine};
use flate2::bufread::MultiGzDecoder;

/// Several times the largest bug report, once unpacked.
pub const MAX_BYTES: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Read(#[from] io::Error),
    #[error("it holds more than {} MiB. Cut it down to the `lspci -vv` and `nvidia-smi -q` parts", MAX_BYTES >> 20)]
    TooLarge,
    #[error("it is not a machine saved by busway ({0}). Make one with `busway check --save FILE`")]
    NotSaved(String),
    #[error("it was saved in format {0} by a newer busway. Upgrade busway to read it")]
    TooNew(u32),
    #[error("it lists PCI devices, but no discrete GPU. Give the whole of `sudo lspci -vv`")]
    NoGpu,
    #[error(
        "it is not a saved machine, nor the output of `sudo lspci -vv` or `nvidia-smi -q`, nor an \
         nvidia-bug-report.log.gz. Give one of those"
    )]
    Unknown,
}

/// Reads a saved machine, `lspci -vv`, `nvidia-smi -q`, or any text around the last two, gzipped or not.
pub fn read_machine(mut input: impl BufRead) -> Result<Machine, Error> {
    let mut bytes = Vec::new();
    if input.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        MultiGzDecoder::new(input).take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    } else {
        input.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    }
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    if let Some(json) = saved::json_in(&text) {
        return saved::read(json);
    }
    let (mut pci, mut smi) = (lspci::Dump::default(), nvidia_smi::Dump::default());
    let mut fallen = BTreeSet::new();
    for line in text.split(['\n', '\r']) {
        let line = unpasted(line);
        pci.read_line(&line);
        smi.read_line(&line);
        fallen.extend(kernel_log::fallen_gpu(&line));
    }
    let lists_devices = !pci.is_empty();
    let mut machine = pci.into_machine();
    machine.host.driver = smi.driver;
    machine.host.is_virtual |= smi.is_virtual;
    merge(&mut machine.gpus, smi.gpus.into_values());
    for gpu in &mut machine.gpus {
        gpu.fell_off_the_bus = gpu.address.as_ref().is_some_and(|address| fallen.contains(address));
    }
    match machine.gpus.len() {
        0 if lists_devices => Err(Error::NoGpu),
        0 => Err(Error::Unknown),
        _ => Ok(machine),
    }
}

/// A line without what terminals, mail and forums add: colours, quoting and changed spaces.
fn unpasted(line: &str) -> String {
    let uncoloured =
        line.contains('\x1b').then(|| strip_ansi_escapes::strip_str(line.replace('\t', " ")));
    let words = uncoloured.as_deref().unwrap_or(line).split_whitespace();
    let mut line =
        words.skip_while(|word| word.chars().all(|c| c == '>')).collect::<Vec<_>>().join(" ");
    line.retain(|c| !"`\u{feff}".contains(c));
    line
}

/// lspci knows the path, and nvidia-smi the name and the load.
fn merge(gpus: &mut Vec<Gpu>, from_driver: impl Iterator<Item = Gpu>) {
    let mut by_address: BTreeMap<_, _> =
        gpus.drain(..).map(|gpu| (gpu.address.clone(), gpu)).collect();
    for gpu in from_driver {
        let Gpu { path, numa_node, name, .. } = by_address.remove(&gpu.address).unwrap_or_default();
        by_address
            .insert(gpu.address.clone(), Gpu { path, numa_node, name: gpu.name.or(name), ..gpu });
    }
    gpus.extend(by_address.into_values().enumerate().map(|(index, gpu)| Gpu { index, ..gpu }));
}
