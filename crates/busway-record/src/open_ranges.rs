//! The NVTX ranges that a thread is in, so that one which began before the recording is not lost.

use std::cell::RefCell;

use busway_data::recording::{RangeKey, Record};

use crate::{
    clock::now,
    log::{self, Log},
    thread_id,
};

/// Deeper ranges are recorded only if they begin in the recording.
const DEEPEST: usize = 8;
const LONGEST_NAME: usize = 200;

#[derive(Clone, Copy)]
struct Open {
    start: i64,
    domain: u32,
    /// The number of the last recording that has it, or zero.
    recorded_in: u32,
    name: [u8; LONGEST_NAME],
    name_len: usize,
}

struct Stack {
    ranges: [Open; DEEPEST],
    depth: usize,
}

// With no destructor, so that it works in a thread that is ending.
thread_local! {
    static STACK: RefCell<Stack> = const {
        let none = Open { start: 0, domain: 0, recorded_in: 0, name: [0; LONGEST_NAME], name_len: 0 };
        RefCell::new(Stack { ranges: [none; DEEPEST], depth: 0 })
    };
}

/// Does nothing in a signal handler that interrupted it.
fn with_stack(work: impl FnOnce(&mut Stack)) {
    STACK.with(|stack| stack.try_borrow_mut().map(|mut stack| work(&mut stack)).ok());
}

fn record_start(log: &mut Log, time: i64, domain: u32, name: &[u8]) {
    let (key, name) = (RangeKey::Nested { thread: thread_id::current(), domain }, log.name(name));
    log.push(time, &Record::RangeStart { key, thread: thread_id::current(), name });
}

/// Records the starts of this thread's ranges that the recording lacks.
pub fn catch_up(log: &mut Log) {
    with_stack(|Stack { ranges, depth }| {
        for open in ranges.iter_mut().take(*depth) {
            if std::mem::replace(&mut open.recorded_in, log.number) != log.number {
                record_start(log, open.start, open.domain, &open.name[..open.name_len]);
            }
        }
    });
}

pub fn push(domain: u32, name: &[u8]) {
    let start = now();
    let recorded_in = log::with(|log| {
        catch_up(log);
        record_start(log, start, domain, name);
        log.number
    });
    with_stack(|Stack { ranges, depth }| {
        if let Some(open) = ranges.get_mut(*depth) {
            (open.start, open.domain, open.recorded_in) = (start, domain, recorded_in.unwrap_or(0));
            open.name_len = name.len().min(LONGEST_NAME);
            open.name[..open.name_len].copy_from_slice(&name[..open.name_len]);
        }
        *depth += 1;
    });
}

pub fn pop(domain: u32) {
    log::with(|log| {
        catch_up(log);
        log.push(
            now(),
            &Record::RangeEnd { key: RangeKey::Nested { thread: thread_id::current(), domain } },
        );
    });
    with_stack(|Stack { ranges, depth }| match ranges.get_mut(..*depth) {
        None => *depth -= 1,
        Some(open) => {
            if let Some(place) = open.iter().rposition(|open| open.domain == domain) {
                open[place..].rotate_left(1);
                *depth -= 1;
            }
        }
    });
}
