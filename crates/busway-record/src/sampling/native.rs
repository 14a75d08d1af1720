//! Samples the stack of a thread in a program without Python.

use busway_data::recording::{Id, Location};

use super::{
    blocked::State,
    running::PerfEvent,
    threads::{self, Thread},
    unwinder::{STACK_LEN, Snapshot, Unwinder},
};
use crate::{
    clock::now,
    maps,
    memory_reader::{gather, range},
};

/// A thread that runs for this many nanoseconds without a sample is in the kernel.
const MAX_SAMPLE_AGE: i64 = 20_000_000;

struct Sampled {
    thread: u32,
    event: Option<PerfEvent>,
    last_time: i64,
}

#[derive(Default)]
pub struct NativeSampler {
    unwinder: Unwinder,
    threads: [Option<Sampled>; threads::MAX],
    stack: Vec<u8>,
}

impl NativeSampler {
    pub fn sample(&mut self, thread: Thread, state: Option<State>) -> Option<Id> {
        let slot = &mut self.threads[thread.slot];
        slot.take_if(|sampled| sampled.thread != thread.id);
        let Sampled { event, last_time, .. } = slot.get_or_insert_with(|| Sampled {
            thread: thread.id,
            event: PerfEvent::open(thread.id),
            last_time: now(),
        });
        let mut latest = None;
        let mut record = |snapshot: &Snapshot<'_>, time, operation| {
            latest = record(&mut self.unwinder, thread, snapshot, time, operation);
            *last_time = time;
        };
        if let Some(event) = event {
            event.drain(|snapshot, time| record(snapshot, time, None));
        }
        if let Some(state @ State::Blocked { stack_pointer, instruction, .. }) = state {
            self.stack.resize(STACK_LEN, 0);
            let len = gather(&[range(stack_pointer as usize, STACK_LEN)], &mut self.stack);
            let stack = &self.stack[..len];
            let snapshot = Snapshot { instruction, stack_pointer, frame_pointer: None, stack };
            record(&snapshot, now(), state.is_waiting().then_some("wait"));
        } else if event.is_none() || now() - *last_time > MAX_SAMPLE_AGE {
            // Without this empty sample, the time would go to the place where it last blocked.
            super::record(thread, now(), |_| Vec::new());
        }
        latest
    }
}

fn record(
    unwinder: &mut Unwinder,
    thread: Thread,
    snapshot: &Snapshot<'_>,
    time: i64,
    operation: Option<&str>,
) -> Option<Id> {
    let addresses = unwinder.unwind(snapshot);
    super::record(thread, time, |log| {
        let location = |&address: &u64| {
            let mapping = maps::containing(&unwinder.mappings, address - 1)?;
            let file = mapping.is_file().then(|| log.name(mapping.path.as_bytes()))?;
            Some(Location::Address { file, offset: mapping.file_offset(address) })
        };
        let mut locations = Vec::from_iter(addresses.iter().rev().filter_map(location));
        locations.extend(operation.map(|name| Location::Builtin(log.name(name.as_bytes()))));
        locations
    })
}
