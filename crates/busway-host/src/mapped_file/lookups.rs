//! Rate-limits the look-ups of which file is mapped at an address, which most uploads gain nothing from.

use std::{
    cell::Cell,
    ops::Range,
    time::{Duration, Instant},
};

use crate::Area;

/// Look-ups take at most one part in this many of the program's time.
const TIME_PER_LOOKUP: u32 = 200;

/// Idle time counts towards the limit up to this much, so that a few look-ups can come in a row.
const BURST: Duration = Duration::from_millis(4);

/// Memory that was not a file's is assumed to stay so for this long.
const NOT_A_FILE_EXPIRY: Duration = Duration::from_millis(50);

/// Before Linux 6.11, each upload in place reads the text of the maps as far as its file. A byte of that
/// takes as long as staging this many.
const BYTES_PER_BYTE_OF_MAPS: usize = 128;

pub fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

thread_local! {
    /// The bounds of the last area that was not a file's, and until when that is believed.
    static NOT_A_FILE: Cell<Option<(usize, usize, Instant)>> = const { Cell::new(None) };
}

/// False for an address that this thread has lately found to be in no file.
pub fn may_be_in_file(address: usize) -> bool {
    let is_known = |(start, end, until)| (start..end).contains(&address) && Instant::now() < until;
    !NOT_A_FILE.get().is_some_and(is_known)
}

pub enum Lookup {
    Skipped,
    /// The range is within a mapping through which the program cannot write to the file. No upload
    /// shorter than `min_len` would gain.
    File {
        area: Area,
        min_len: usize,
    },
    Other,
}

#[derive(Default)]
pub struct Lookups {
    next: Option<Instant>,
}

impl Lookups {
    pub const fn new() -> Self {
        Self { next: None }
    }

    pub fn look_at(&mut self, range: &Range<usize>) -> Lookup {
        let now = Instant::now();
        if self.next.is_some_and(|next| now < next) {
            return Lookup::Skipped;
        }
        let area = Area::with_text_read(range.start);
        self.next =
            self.next.max(now.checked_sub(BURST)).map(|it| it + now.elapsed() * TIME_PER_LOOKUP);
        match area {
            Some((area, _)) if area.file.is_none() || (area.is_shared && area.is_writable) => {
                NOT_A_FILE.set(Some((area.range.start, area.range.end, now + NOT_A_FILE_EXPIRY)));
                Lookup::Other
            }
            Some((area, text)) if contains(&area.range, range) => {
                Lookup::File { area, min_len: text * BYTES_PER_BYTE_OF_MAPS }
            }
            _ => Lookup::Other,
        }
    }
}
