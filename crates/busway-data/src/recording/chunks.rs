//! Frames records so that a reader can step over one that a full disk or a kill cut short.

use std::io::{self, Read};

use super::records::Record;

/// Like PNG's, it shows a transfer that changed line endings or dropped the eighth bit.
pub const MAGIC: &[u8; 12] = b"\x89BUSWAY\r\n\x1a\n\0";
pub const VERSION: u32 = 1;

const MARK: &[u8; 4] = b"\xb5CHK";
/// The mark, the checksum of all that follows it, the length of the records, and the process.
const FRAME: usize = 20;
const LONGEST: usize = 4 << 20;
/// Each failed checksum costs up to `LONGEST`, so reading stops after this many.
const MOST_DAMAGED: u64 = 256;

/// With an empty chunk, whose `token` tells this file from another of the same name.
pub fn header(token: u64) -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes(), &Chunk::default().framed(token)].concat()
}

/// Records on their way to the file. Each time is stored as the step from the last.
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
        let step = time.wrapping_sub(std::mem::replace(&mut self.last_time, time));
        postcard::to_io(&(step, record), &mut self.records).expect("a Vec takes any record");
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
        self.records.len() >= LONGEST / 4
    }

    /// `process` tells the writers of one file apart, where pids can repeat.
    pub fn framed(&self, process: u64) -> Vec<u8> {
        let len = (self.records.len() as u32).to_le_bytes();
        let mut bytes = [MARK, &[0; 4], &len, &process.to_le_bytes()[..], &self.records].concat();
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

/// What was stepped over.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Damage {
    pub bytes: u64,
    /// The rest of the file was not read.
    pub gave_up: bool,
}

/// Visits each record with its process and time, in the memory of a few chunks.
pub fn read(
    mut input: impl Read,
    mut visit: impl FnMut(u64, i64, Record),
) -> Result<Damage, ReadError> {
    let mut window = Vec::new();
    input.by_ref().take(MAGIC.len() as u64 + 4).read_to_end(&mut window)?;
    match window.strip_prefix(MAGIC).and_then(word) {
        Some(VERSION) => window.clear(),
        Some(newer) if newer > VERSION => return Err(ReadError::TooNew(newer)),
        _ => return Err(ReadError::Header),
    }
    let (mut damage, mut failures, mut at, mut has_ended) = (Damage::default(), 0, 0, false);
    loop {
        if !has_ended && window.len() - at < FRAME + LONGEST {
            window.drain(..std::mem::take(&mut at));
            let read = input.by_ref().take(2 * LONGEST as u64).read_to_end(&mut window);
            // A compressed file that was cut short ends in an error.
            damage.gave_up |= read.is_err();
            has_ended = !read.is_ok_and(|len| len == 2 * LONGEST);
        }
        let rest = &window[at..];
        if rest.is_empty() || failures == MOST_DAMAGED {
            damage.gave_up |= !rest.is_empty();
            return Ok(damage);
        }
        let is_marked = rest.starts_with(MARK);
        match is_marked.then(|| visit_chunk(rest, &mut visit)).flatten() {
            Some(len) => at += len,
            None => {
                let skipped = 1 + rest[1..].iter().take_while(|&&byte| byte != MARK[0]).count();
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
    let len = Some(word(bytes.get(8..)?)? as usize).filter(|&len| len <= LONGEST)?;
    let chunk = bytes.get(..FRAME + len)?;
    (Some(crc32fast::hash(&chunk[8..])) == word(&chunk[4..])).then_some(())?;
    let process = u64::from_le_bytes(*chunk[12..].first_chunk()?);
    let (mut records, mut time) = (&chunk[FRAME..], 0i64);
    while !records.is_empty() {
        let ((step, record), rest) = postcard::take_from_bytes(records).ok()?;
        (records, time) = (rest, time.wrapping_add(step));
        visit(process, time, record);
    }
    Some(chunk.len())
}
