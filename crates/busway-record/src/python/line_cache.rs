//! The lines of another thread's frames, each of which takes ten system calls to read.

use foldhash::HashMap;

use super::{Frame, Python};
use crate::{clock::now, memory_reader::MemoryReader};

/// A freed code object's address can be used again, so a line is trusted for this many nanoseconds.
const LIFETIME: i64 = 2_000_000_000;

pub struct Line {
    pub text: String,
    pub is_users: bool,
}

#[derive(Default)]
pub struct LineCache {
    lines: HashMap<Frame, Option<Line>>,
    cleared_at: i64,
}

impl LineCache {
    pub fn expire(&mut self) {
        if now() - self.cleared_at > LIFETIME {
            *self = Self { cleared_at: now(), ..Self::default() };
        }
    }

    /// A frame without code has no line.
    pub fn read(&mut self, python: &Python, frame: Frame) -> Option<&Line> {
        let read = || {
            let code = python.code(frame, MemoryReader::CHECKED)?;
            let text = python.describe(&code, MemoryReader::CHECKED)?;
            Some(Line { text, is_users: code.is_users() })
        };
        self.lines.entry(frame).or_insert_with(read).as_ref()
    }

    pub fn get(&self, frame: Frame) -> Option<&Line> {
        self.lines.get(&frame)?.as_ref()
    }
}
