//! Decodes CPython's line tables. Each function maps a bytecode offset to a line number, relative
//! to the code object's first line.

/// Decodes the table of Python 3.10, whose entries are pairs of a length in bytes and a line delta.
pub fn decode_pairs(table: &[u8], offset: usize) -> Option<i64> {
    const NO_LINE: i8 = -128;
    let (mut end, mut line) = (0, 0);
    table.chunks_exact(2).find_map(|pair| {
        end += usize::from(pair[0]);
        line += Some(pair[1] as i8).filter(|&delta| delta != NO_LINE).map_or(0, i64::from);
        (offset < end).then_some(line)
    })
}

/// Decodes the location table of Python 3.11 and later. An entry's first byte has its top bit set,
/// and holds the entry's form and its length in two-byte instructions.
pub fn decode_locations(table: &[u8], offset: usize) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    table.chunk_by(|_, next| next & 0x80 == 0).find_map(|entry| {
        end += 2 * (usize::from(entry[0] & 7) + 1);
        line += match entry[0] >> 3 & 15 {
            form @ 10..=12 => i64::from(form) - 10,
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        (offset < end).then_some(line)
    })
}

/// Decodes a varint with six bits in each byte, least significant first. The lowest bit is the
/// sign.
fn signed_varint(bytes: &[u8]) -> i64 {
    let len = bytes.iter().take(6).position(|byte| byte & 0x40 == 0).map_or(0, |last| last + 1);
    let number =
        bytes[..len].iter().rev().fold(0, |number, &byte| number << 6 | i64::from(byte & 0x3f));
    if number & 1 == 1 { -(number >> 1) } else { number >> 1 }
}
