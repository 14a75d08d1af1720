//! Tracks each thread's open NVTX ranges, so that a range that began before the recording is not
//! lost.

use std::cell::RefCell;

use busway_data::recording::{RangeKey, Record};

use crate::{
    clock::now,
    log::{self, Log},
    thread_id,
};

/// Deeper ranges are recorded only if they begin in the recording.
const MAX_DEPTH: usize = 8;
const MAX_NAME_LEN: usize = 200;

#[derive(Clone, Copy)]
struct OpenRange {
    start: i64,
    domain: u32,
    /// The generation of the last log that has this range's start, or zero.
    recorded_in: u32,
    name: [u8; MAX_NAME_LEN],
    name_len: usize,
}

struct Stack {
    ranges: [OpenRange; MAX_DEPTH],
    depth: usize,
}

// This has no destructor, so it still works in a thread that is exiting.
thread_local! {
    static STACK: RefCell<Stack> = const {
        let empty = OpenRange { start: 0, domain: 0, recorded_in: 0, name: [0; MAX_NAME_LEN], name_len: 0 };
        RefCell::new(Stack { ranges: [empty; MAX_DEPTH], depth: 0 })
    };
}

/// Does nothing when called from a signal handler that interrupted another call.
fn with_stack(work: impl FnOnce(&mut Stack)) {
    STACK.with(|stack| stack.try_borrow_mut().map(|mut stack| work(&mut stack)).ok());
}

fn record_start(log: &mut Log, time: i64, domain: u32, name: &[u8]) {
    let (key, name) = (RangeKey::Nested { thread: thread_id::current(), domain }, log.name(name));
    log.push(time, &Record::RangeStart { key, thread: thread_id::current(), name });
}

/// Records the starts of this thread's ranges that the recording lacks.
pub fn record_missing_starts(log: &mut Log) {
    with_stack(|Stack { ranges, depth }| {
        for open in ranges.iter_mut().take(*depth) {
            if std::mem::replace(&mut open.recorded_in, log.generation) != log.generation {
                record_start(log, open.start, open.domain, &open.name[..open.name_len]);
            }
        }
    });
}

pub fn push(domain: u32, name: &[u8]) {
    let start = now();
    let recorded_in = log::with(|log| {
        record_missing_starts(log);
        record_start(log, start, domain, name);
        log.generation
    });
    with_stack(|Stack { ranges, depth }| {
        if let Some(open) = ranges.get_mut(*depth) {
            (open.start, open.domain, open.recorded_in) = (start, domain, recorded_in.unwrap_or(0));
            open.name_len = name.len().min(MAX_NAME_LEN);
            open.name[..open.name_len].copy_from_slice(&name[..open.name_len]);
        }
        *depth += 1;
    });
}

pub fn pop(domain: u32) {
    log::with(|log| {
        record_missing_starts(log);
        log.push(
            now(),
            &Record::RangeEnd { key: RangeKey::Nested { thread: thread_id::current(), domain } },
        );
    });
    with_stack(|Stack { ranges, depth }| match ranges.get_mut(..*depth) {
        None => *depth -= 1,
        Some(open) => {
            if let Some(index) = open.iter().rposition(|open| open.domain == domain) {
                open[index..].rotate_left(1);
                *depth -= 1;
            }
        }
    });
}
