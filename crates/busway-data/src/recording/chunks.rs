//! Frames records so that a reader can skip one that a full disk or a kill cut short.

use std::io::{self, Read};

use super::records::Record;

/// Like PNG's signature, this detects a transfer that changed line endings or dropped the eighth
/// bit.
pub const MAGIC: &[u8; 12] = b"\x89BUSWAY\r\n\x1a\n\0";
/// Format 2 only adds kinds of record.
pub const VERSION: u32 = 2;

const MARKER: &[u8; 4] = b"\xb5CHK";
/// A frame has the marker, a checksum of all that follows it, the records' length and the process.
const FRAME_LEN: usize = 20;
const MAX_CHUNK_LEN: usize = 4 << 20;
/// Each failed checksum costs up to `MAX_CHUNK_LEN`, so reading stops after this many.
const MAX_BAD_CHUNKS: u64 = 256;

/// The file's header. It ends in an empty chunk, whose `token` tells this file from another of the
/// same name.
pub fn header(token: u64) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &Chunk::default().framed(token)].concat()
}

/// A buffer of records to append. Each time is stored as a delta from the previous one.
#[derive(Default)]
pub struct Chunk {
    records: Vec<u8>,
    count: u64,
    last_time: i64,
}

impl Chunk {
    pub fn of(records: impl IntoIterator<Item = Record>) -> Self {
        let mut chunk = Self::default();
        records.into_iter().for_each(|record| chunk.define(&record));
        chunk
    }

    pub fn push(&mut self, time: i64, record: &Record) {
        let delta = time.wrapping_sub(std::mem::replace(&mut self.last_time, time));
        postcard::to_io(&(delta, record), &mut self.records).expect("a Vec takes any record");
        self.count += 1;
    }

    /// Adds a record whose time does not matter.
    pub fn define(&mut self, record: &Record) {
        self.push(self.last_time, record);
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn is_full(&self) -> bool {
        self.records.len() >= MAX_CHUNK_LEN / 4
    }

    /// `process` tells the writers of one file apart, where pids can repeat.
    pub fn framed(&self, process: u64) -> Vec<u8> {
        let len = (self.records.len() as u32).to_le_bytes();
        let mut bytes = [MARKER, &[0; 4], &len, &process.to_le_bytes()[..], &self.records].concat();
        let checksum = crc32fast::hash(&bytes[8..]);
        bytes[4..8].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is a recording with a damaged start. Copy it again, as a binary file")]
    Header,
    #[error(
        "it is a recording in format {0}, and this busway reads up to {VERSION}. Upgrade busway"
    )]
    TooNew(u32),
}

/// The corrupt parts that the reader skipped.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Damage {
    pub bytes: u64,
    /// The rest of the file was not read.
    pub gave_up: bool,
}

/// Visits each record with its process and time. It holds only a few chunks in memory.
pub fn read(
    mut input: impl Read,
    mut visit: impl FnMut(u64, i64, Record),
) -> Result<Damage, ReadError> {
    let mut window = Vec::new();
    input.by_ref().take(MAGIC.len() as u64 + 4).read_to_end(&mut window)?;
    match window.strip_prefix(MAGIC).and_then(word) {
        Some(1..=VERSION) => window.clear(),
        Some(newer) if newer > VERSION => return Err(ReadError::TooNew(newer)),
        _ => return Err(ReadError::Header),
    }
    let (mut damage, mut failures, mut at, mut has_ended) = (Damage::default(), 0, 0, false);
    loop {
        if !has_ended && window.len() - at < FRAME_LEN + MAX_CHUNK_LEN {
            window.drain(..std::mem::take(&mut at));
            let read = input.by_ref().take(2 * MAX_CHUNK_LEN as u64).read_to_end(&mut window);
            // A compressed file that was cut short ends in an error.
            damage.gave_up |= read.is_err();
            has_ended = !read.is_ok_and(|len| len == 2 * MAX_CHUNK_LEN);
        }
        let rest = &window[at..];
        if rest.is_empty() || failures == MAX_BAD_CHUNKS {
            damage.gave_up |= !rest.is_empty();
            return Ok(damage);
        }
        let is_marked = rest.starts_with(MARKER);
        match is_marked.then(|| visit_chunk(rest, &mut visit)).flatten() {
            Some(len) => at += len,
            None => {
                let skipped = 1 + rest[1..].iter().take_while(|&&byte| byte != MARKER[0]).count();
                (at, failures) = (at + skipped, failures + u64::from(is_marked));
                damage.bytes += skipped as u64;
            }
        }
    }
}

fn word(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_le_bytes)
}

/// Gives the length of the chunk at the start of `bytes`, if it is whole.
fn visit_chunk(bytes: &[u8], visit: &mut impl FnMut(u64, i64, Record)) -> Option<usize> {
    let len = Some(word(bytes.get(8..)?)? as usize).filter(|&len| len <= MAX_CHUNK_LEN)?;
    let chunk = bytes.get(..FRAME_LEN + len)?;
    (Some(crc32fast::hash(&chunk[8..])) == word(&chunk[4..])).then_some(())?;
    let process = u64::from_le_bytes(*chunk[12..].first_chunk()?);
    let (mut records, mut time) = (&chunk[FRAME_LEN..], 0i64);
    while !records.is_empty() {
        let ((delta, record), rest) = postcard::take_from_bytes(records).ok()?;
        (records, time) = (rest, time.wrapping_add(delta));
        visit(process, time, record);
    }
    Some(chunk.len())
}
