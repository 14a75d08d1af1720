//! Has the kernel copy the registers and stack of a native thread while it runs.
//!
//! A perf event does that unseen. A signal would work where those are refused, but could overflow a
//! fiber's stack, or reach `sigwait`.

use perf_event::{Builder, Clock, SampleFlag, Sampler, data::Record, events::Software};

use super::{
    NATIVE_PERIOD,
    unwinder::{STACK_LEN, Snapshot},
};

/// The frame pointer, the stack pointer and the instruction pointer, in the kernel's numbering.
const REGISTERS: u64 = 0b111 << 6;
/// The ring buffer holds three samples, and counts against the user's limit of locked memory.
const BUFFER_LEN: usize = 4 * STACK_LEN;

pub struct PerfEvent(Sampler);

impl PerfEvent {
    /// This needs no rights where `kernel.perf_event_paranoid` is 2 or less.
    pub fn open(thread: u32) -> Option<Self> {
        let event = Builder::new(Software::TASK_CLOCK)
            .observe_pid(thread as i32)
            .sample_period(NATIVE_PERIOD as u64)
            .sample(SampleFlag::TIME | SampleFlag::REGS_USER | SampleFlag::STACK_USER)
            .sample_regs_user(REGISTERS)
            .sample_stack_user(STACK_LEN as u32)
            .clockid(Clock::MONOTONIC)
            .enabled(true)
            .build();
        event.ok()?.sampled(BUFFER_LEN).ok().map(Self)
    }

    /// Visits each new sample, with its time.
    pub fn drain(&mut self, mut visit: impl FnMut(&Snapshot<'_>, i64)) {
        while let Some(record) = self.0.next_record() {
            if let Ok(Record::Sample(sample)) = record.parse_record()
                && let Some(&[frame_pointer, stack_pointer, instruction]) =
                    sample.regs_user().map(|registers| &*registers.regs)
                && let Some((stack, time)) = sample.stack_user().zip(sample.time())
            {
                let frame_pointer = Some(frame_pointer);
                visit(&Snapshot { instruction, stack_pointer, frame_pointer, stack }, time as i64);
            }
        }
    }
}
