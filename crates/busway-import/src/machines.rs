//! Reads machines from saved files and from other tools' output, whichever the input holds.

use std::io::{BufRead, Read};

use busway_data::machine::Machine;
use flate2::bufread::MultiGzDecoder;

use crate::{
    dump,
    error::{Error, MAX_BYTES},
    head::GZIP,
    saved::{self, Part},
};

/// Like [`read_machines`], for input that must be of one machine.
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
