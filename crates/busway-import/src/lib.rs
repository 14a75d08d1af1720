//! Reads saved machines and other tools' output into busway's data, a file for each format.

#![forbid(unsafe_code)]

mod dump;
mod head;
mod kernel_log;
mod lspci;
mod nvidia_smi;
mod saved;
pub mod trace;

use std::io::{self, BufRead, Read};

use busway_data::machine::Machine;
use flate2::bufread::MultiGzDecoder;

pub use head::Head;
use saved::Part;

const GZIP: &[u8] = &[0x1f, 0x8b];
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
    #[error("it shows no GPU. {0}")]
    Incomplete(String),
    #[error(
        "it holds {0} dumps or saved machines, one after another. Give them one at a time, or all to \
         `busway compare`"
    )]
    Several(usize),
    #[error(
        "it joins files of which only some are gzipped, or UTF-16. Give them one at a time, or join \
         plain text"
    )]
    MixedEncodings,
}

/// As [`read_machines`], for input that must be of one machine.
pub fn read_machine(input: impl BufRead) -> Result<Machine, Error> {
    let [machine] =
        read_machines(input)?.try_into().map_err(|all: Vec<_>| Error::Several(all.len()))?;
    Ok(machine)
}

/// Reads saved machines, `lspci -vv` and `nvidia-smi -q` with any text around them, gzipped or not.
/// There is at least one machine, and each lists its [omissions](Machine::omissions).
pub fn read_machines(mut input: impl BufRead) -> Result<Vec<Machine>, Error> {
    let mut bytes = Vec::new();
    if input.fill_buf()?.starts_with(GZIP) {
        MultiGzDecoder::new(input).take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    } else {
        input.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    }
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    let (text, encoding, _) = encoding_rs::UTF_8.decode(&bytes);
    if hides_another_file(&bytes, encoding == encoding_rs::UTF_8) {
        return Err(Error::MixedEncodings);
    }
    let (mut machines, mut has_saved) = (Vec::new(), false);
    for part in saved::split(&text)? {
        has_saved |= matches!(part, Part::Machine(_));
        match part {
            Part::Machine(machine) => machines.push(*machine),
            Part::Text(text) => machines.extend(dump::read(text)),
        }
    }
    if has_saved || machines.iter().any(|machine| !machine.gpus.is_empty()) {
        return Ok(machines);
    }
    Err(match (machines.iter().flat_map(Machine::omissions).next(), saved::json_in(&text)) {
        (Some(omission), _) => Error::Incomplete(omission.clone()),
        (None, Some(json)) => saved::read(json).err().unwrap_or(Error::Unknown),
        (None, None) if machines.is_empty() => Error::Unknown,
        (None, None) => Error::NoGpu,
    })
}

/// Whether `cat` has added a file that decoding would turn to noise, and so leave out.
fn hides_another_file(bytes: &[u8], is_utf8: bool) -> bool {
    // The first is gzip's magic number, and the second a byte order mark before a letter.
    let starts_another =
        |start: &[u8]| matches!(start, [0x1f, 0x8b, 8, 0 | 8] | [0xff, 0xfe, b'\n'..=b'~', 0]);
    let text = || String::from_utf8_lossy(bytes);
    match is_utf8 {
        true => bytes.windows(4).any(starts_another),
        false => dump::is_dump(&text()) || saved::is_machine(&text()),
    }
}
