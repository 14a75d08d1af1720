//! A plane: one byte of each of a block's values, or its bitmap.
//!
//! It starts with four bytes: its kind, a detail, and its body's length in words as 16 bits.
//!
//! | kind | detail | body, padded to whole words |
//! | --- | --- | --- |
//! | constant | the byte | none |
//! | raw | | the bytes |
//! | coded | symbols, less one | the [`Code`], a byte for each stream's size, and the streams |
//!
//! A stream holds the codes of [`STREAM`] bytes, from the highest bit down.

use busway_cuda::unpack::{LONGEST_CODE, STREAM};

use super::code::Code;

const CONSTANT: u8 = 0;
const RAW: u8 = 1;
const CODED: u8 = 2;
const HEADER: usize = 4;

/// Bytes that a plane's writer needs beyond the plane's own length.
pub const SLACK: usize = 16;

/// Each writer returns how many bytes it wrote.
pub fn write_constant(byte: u8, out: &mut [u8]) -> usize {
    finish([CONSTANT, byte], 0, out)
}

#[inline(always)]
pub fn write(plane: &[u8], out: &mut [u8]) -> usize {
    if !looks_random(plane) {
        let counts = count(plane);
        if let Some(only) = counts.iter().position(|&count| count as usize == plane.len()) {
            return write_constant(only as u8, out);
        }
        if let Some(code) = Code::new(&counts)
            && let Some(len) = write_coded(plane, &counts, &code, out)
        {
            return len;
        }
    }
    out[HEADER..][..plane.len()].copy_from_slice(plane);
    finish([RAW, 0], plane.len(), out)
}

fn finish([kind, detail]: [u8; 2], body: usize, out: &mut [u8]) -> usize {
    let words = body.div_ceil(4);
    out[..HEADER].copy_from_slice(&[kind, detail, words as u8, (words >> 8) as u8]);
    out[HEADER + body..HEADER + 4 * words].fill(0);
    HEADER + 4 * words
}

/// Whether a sample has so few equal pairs that a byte holds over 7.4 bits, as mantissas do.
fn looks_random(plane: &[u8]) -> bool {
    const SAMPLE: usize = 512;
    let (mut seen, mut pairs) = ([0; 256], 0);
    // The step is odd, since rows are mostly a power of two long.
    for &byte in plane.iter().step_by((plane.len() / SAMPLE).saturating_sub(1) | 1).take(SAMPLE) {
        pairs += seen[usize::from(byte)];
        seen[usize::from(byte)] += 1;
    }
    plane.len() >= SAMPLE && pairs < SAMPLE * SAMPLE / 2 / 170
}

#[inline(always)]
fn count(plane: &[u8]) -> [u32; 256] {
    // Separate histograms keep a run of equal bytes from waiting on one counter.
    let mut histograms = [[0u32; 256]; 8];
    let (groups, rest) = plane.as_chunks::<8>();
    for group in groups {
        histograms
            .iter_mut()
            .zip(group)
            .for_each(|(histogram, &byte)| histogram[usize::from(byte)] += 1);
    }
    rest.iter().for_each(|&byte| histograms[0][usize::from(byte)] += 1);
    std::array::from_fn(|byte| histograms.iter().map(|histogram| histogram[byte]).sum())
}

/// `None` if it might not shrink.
#[inline(always)]
fn write_coded(plane: &[u8], counts: &[u32; 256], code: &Code, out: &mut [u8]) -> Option<usize> {
    let (mut codes, mut lengths, mut bits) = ([0u32; 256], [0u32; 256], 0);
    for (symbol, code, length) in code.entries() {
        (codes[usize::from(symbol)], lengths[usize::from(symbol)]) = (code, length);
        bits += (counts[usize::from(symbol)] * length) as usize;
    }
    let (streams, table) = (plane.len().div_ceil(STREAM), LONGEST_CODE + code.symbols.len());
    if table + 2 * streams + bits / 8 >= plane.len() {
        return None;
    }
    let (head, body) = out[HEADER..].split_at_mut(table + streams);
    head[..LONGEST_CODE].copy_from_slice(&code.by_length);
    head[LONGEST_CODE..table].copy_from_slice(&code.symbols);
    let mut end = 0;
    for (stream, size) in plane.chunks(STREAM).zip(&mut head[table..]) {
        let (start, mut held, mut pending) = (end, 0, 0u64);
        let mut put = |symbols: &[u8]| {
            let (code, length) = symbols.iter().fold((0, 0), |(code, length), &symbol| {
                let own = lengths[usize::from(symbol)];
                (code << own | u64::from(codes[usize::from(symbol)]), length + own)
            });
            (pending, held) = (pending << length | code, held + length);
            body[end..end + 8].copy_from_slice(&(pending << (64 - held)).to_be_bytes());
            (end, held) = (end + held as usize / 8, held % 8);
        };
        let (groups, rest) = stream.as_chunks::<4>();
        groups.iter().for_each(|group| put(group));
        rest.chunks(1).for_each(&mut put);
        end += usize::from(held > 0);
        *size = (end - start) as u8;
    }
    Some(finish([CODED, (code.symbols.len() - 1) as u8], table + streams + end, out))
}

/// Fills `plane` from the start of `input`, and returns what follows. It favours clarity over speed.
pub fn read<'a>(input: &'a [u8], plane: &mut [u8]) -> &'a [u8] {
    let (kind, detail, words) = (input[0], input[1], u16::from_le_bytes([input[2], input[3]]));
    let (body, rest) = input[HEADER..].split_at(4 * usize::from(words));
    match kind {
        CONSTANT => plane.fill(detail),
        RAW => plane.copy_from_slice(&body[..plane.len()]),
        _ => {
            let (&by_length, body) = body.split_first_chunk().expect("we wrote it");
            let (symbols, body) = body.split_at(usize::from(detail) + 1);
            let mut table = [(0, 0); 1 << LONGEST_CODE];
            for (symbol, code, length) in (Code { by_length, symbols: symbols.into() }).entries() {
                let spare = LONGEST_CODE as u32 - length;
                table[(code << spare) as usize..][..1 << spare].fill((symbol, length));
            }
            let (sizes, mut body) = body.split_at(plane.len().div_ceil(STREAM));
            for (stream, &size) in plane.chunks_mut(STREAM).zip(sizes) {
                let mut bytes = body.split_off(..size.into()).expect("we wrote it").iter();
                let (mut bits, mut held) = (0u32, 0);
                for byte in stream {
                    while held < LONGEST_CODE as u32 {
                        bits |= u32::from(*bytes.next().unwrap_or(&0)) << (24 - held);
                        held += 8;
                    }
                    let (symbol, length) = table[(bits >> (32 - LONGEST_CODE)) as usize];
                    (*byte, bits, held) = (symbol, bits << length, held - length);
                }
            }
        }
    }
    rest
}
