//! Samples a thread's Python stack while it runs, with no signal and no lock.

use std::ops::ControlFlow;

use busway_data::recording::{Id, Location};
use foldhash::HashMap;

use super::{
    blocked::State,
    page_cache::PageCache,
    threads::{self, Thread},
};
use crate::{
    clock::now,
    memory_reader::{Memory, MemoryReader},
    python::{Frame, Python},
};

/// A freed code object's address can be used again, so a line is trusted for this many nanoseconds.
const LINE_LIFETIME: i64 = 2_000_000_000;
/// A thread's outermost code is taken to have changed after this many samples in a row.
const SAMPLES_TO_CHANGE_ROOT: u32 = 8;

/// A generator that yields while it is read has no caller, so its stack ends at the wrong code.
#[derive(Default)]
struct Root {
    thread: u32,
    code: usize,
    mismatches: u32,
}

impl Root {
    fn accepts(&mut self, thread: Thread, code: usize) -> bool {
        self.mismatches += 1;
        if self.code == code || self.thread != thread.id || self.mismatches > SAMPLES_TO_CHANGE_ROOT
        {
            *self = Self { thread: thread.id, code, mismatches: 0 };
        }
        self.mismatches == 0
    }
}

struct Line {
    text: String,
    is_users: bool,
}

pub struct PythonSampler {
    python: &'static Python,
    pages: [PageCache; threads::MAX],
    roots: [Root; threads::MAX],
    /// A frame without code has no line.
    lines: HashMap<Frame, Option<Line>>,
    lines_cleared_at: i64,
}

impl PythonSampler {
    pub fn new(python: &'static Python) -> Self {
        Self {
            python,
            pages: Default::default(),
            roots: Default::default(),
            lines: HashMap::default(),
            lines_cleared_at: now(),
        }
    }

    pub fn sample(&mut self, thread: Thread, state: Option<State>) -> Option<Id> {
        let (python, pages, time) = (self.python, &mut self.pages[thread.slot], now());
        pages.refresh();
        let mut frames = Vec::new();
        python.walk(thread.python_state, pages, |frame| {
            frames.push(frame);
            ControlFlow::Continue(())
        })?;
        if frames.last().is_some_and(|root| !self.roots[thread.slot].accepts(thread, root.code)) {
            return None;
        }
        let flag = python.collecting_flag.and_then(|address| pages.word(address));
        let operation = match flag.map(|word| word as u32) {
            Some(1) => Some("gc.collect"),
            _ => state.and_then(State::operation),
        };
        if time - self.lines_cleared_at > LINE_LIFETIME {
            self.lines.clear();
            self.lines_cleared_at = time;
        }
        for &frame in &frames {
            self.lines.entry(frame).or_insert_with(|| {
                let code = python.code(frame, MemoryReader::CHECKED)?;
                let text = python.describe(&code, MemoryReader::CHECKED)?;
                Some(Line { text, is_users: code.is_users() })
            });
        }
        super::record(thread, time, |log| {
            let lines = frames.iter().rev().filter_map(|frame| self.lines[frame].as_ref());
            let mut locations = Vec::from_iter(lines.map(|line| {
                let name = log.name(line.text.as_bytes());
                if line.is_users { Location::User(name) } else { Location::Library(name) }
            }));
            let operation = operation.filter(|_| !locations.is_empty());
            locations.extend(operation.map(|name| Location::Builtin(log.name(name.as_bytes()))));
            locations
        })
    }
}
