//! Samples a thread's Python stack while it runs, with no signal and no lock.

use std::ops::ControlFlow;

use busway_data::recording::{Id, Location};

use super::{
    blocked::State,
    threads::{self, Thread},
};
use crate::{
    clock::now,
    memory_reader::Memory,
    python::{LineCache, PageCache, Python},
};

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

pub struct PythonSampler {
    python: &'static Python,
    pages: [PageCache; threads::MAX],
    roots: [Root; threads::MAX],
    lines: LineCache,
}

impl PythonSampler {
    pub fn new(python: &'static Python) -> Self {
        Self {
            python,
            pages: Default::default(),
            roots: Default::default(),
            lines: LineCache::default(),
        }
    }

    pub fn sample(&mut self, thread: Thread, state: Option<State>) -> Option<Id> {
        let (python, pages, time) = (self.python, self.pages[thread.slot].refresh(), now());
        let mut frames = Vec::new();
        python.walk(thread.python_state, pages, |frame| {
            frames.push(frame);
            ControlFlow::Continue(())
        })?;
        if frames.last().is_some_and(|root| !self.roots[thread.slot].accepts(thread, root.code)) {
            return None;
        }
        let flag = python.collecting_flag.and_then(|address| pages.word(address));
        // A collection holds up every thread but those that are blocked anyway.
        let collection = flag.is_some_and(|word| word as u32 == 1).then_some("gc.collect");
        let operation = state.and_then(State::operation).or(collection);
        self.lines.expire();
        // The lines are read before the log is locked.
        frames.iter().for_each(|&frame| _ = self.lines.read(python, frame));
        super::record(thread, time, |log| {
            let lines = frames.iter().rev().filter_map(|&frame| self.lines.get(frame));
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
