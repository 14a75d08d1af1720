//! Samples the stack of a thread in a program without Python.

use busway_data::recording::{Id, Location};

use super::{
    blocked::{ProcFiles, State},
    running::{self, SIGNAL, Timer},
    threads::{self, Thread},
    unwinder::{Snapshot, Unwinder},
};
use crate::{clock::now, maps};

#[derive(Default)]
pub struct NativeSampler {
    unwinder: Unwinder,
    timers: [Option<Timer>; threads::MAX],
    blocked: Option<Box<Snapshot>>,
}

impl NativeSampler {
    pub fn sample(
        &mut self,
        thread: Thread,
        state: Option<State>,
        files: Option<&mut ProcFiles>,
    ) -> Option<Id> {
        let earlier = running::take(thread, |snapshot, time| {
            record(&mut self.unwinder, thread, snapshot, time)
        });
        let timer = &mut self.timers[thread.slot];
        timer.take_if(|timer| timer.thread != thread.id);
        // A blocked signal would stay pending, where `sigwait` could find it.
        let is_running = matches!(state, Some(State::Running))
            && files.is_some_and(|files| files.accepts_signal(thread, SIGNAL));
        if is_running && timer.is_none() {
            *timer = Timer::new(thread);
        }
        if let Some(timer) = timer {
            timer.set_armed(is_running && running::has_our_handler());
        }
        let Some(State::Blocked { stack_pointer, instruction, .. }) = state else { return earlier };
        let snapshot = self.blocked.get_or_insert_with(|| Box::new(Snapshot::EMPTY));
        snapshot.fill(instruction, stack_pointer, None);
        record(&mut self.unwinder, thread, snapshot, now())
    }
}

fn record(unwinder: &mut Unwinder, thread: Thread, snapshot: &Snapshot, time: i64) -> Option<Id> {
    let addresses = Some(unwinder.unwind(snapshot)).filter(|addresses| !addresses.is_empty())?;
    super::record(thread, time, |log| {
        let location = |&address: &u64| {
            let mapping = maps::containing(&unwinder.mappings, address - 1)?;
            let file = mapping.is_file().then(|| log.name(mapping.path.as_bytes()))?;
            Some(Location::Address { file, offset: mapping.file_offset(address) })
        };
        addresses.iter().rev().filter_map(location).collect()
    })
}
