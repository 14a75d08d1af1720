//! Tracks the program's unfinished GPU work with events, which can be queried without blocking.

use std::{
    mem::ManuallyDrop,
    thread,
    time::{Duration, Instant},
};

use busway_cuda::{Context, Error, Event, Result, StreamRef, sys::CUresult};

use crate::thread_id;

/// A wait yields between polls for this long, and then sleeps between them.
const YIELD_TIME: Duration = Duration::from_micros(500);

/// A context and its unique ID. The program may destroy it at any time, and its handle may be
/// reused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TrackedContext {
    pub context: Context,
    id: u64,
}

impl TrackedContext {
    pub fn of(stream: StreamRef<'_>) -> Result<Self> {
        let no_context =
            Error::Call { function: "cuStreamGetCtx", code: CUresult::CUDA_ERROR_INVALID_CONTEXT };
        let context = stream.context()?.ok_or(no_context)?;
        Ok(Self { context, id: context.id()? })
    }

    pub fn exists(self) -> bool {
        self.context.id() == Ok(self.id)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Completion {
    /// The work finishes without any further action by the program.
    Independent,
    /// The work may finish only after something that the program has not done yet.
    MayWaitForHost,
}

struct StreamEvent {
    owner: TrackedContext,
    /// The stream's handle, and the thread ID if it is the per-thread default stream.
    stream: (usize, u32),
    completion: Completion,
    /// This is dropped only if its context still exists, since destroying a context frees it.
    event: ManuallyDrop<Event>,
}

impl Drop for StreamEvent {
    fn drop(&mut self) {
        if self.owner.exists() {
            // SAFETY: this is the event's last use.
            unsafe { ManuallyDrop::drop(&mut self.event) };
        }
    }
}

/// Holds at most one event for each stream and kind of [`Completion`].
#[derive(Default)]
pub struct PendingWork(Vec<StreamEvent>);

impl PendingWork {
    /// Records an event behind the work that was just queued on the stream.
    pub fn record(&mut self, stream: StreamRef<'_>, completion: Completion) -> Result<()> {
        let thread = if stream == StreamRef::PER_THREAD { thread_id::current() } else { 0 };
        let (owner, key) = (TrackedContext::of(stream)?, (stream.as_raw() as usize, thread));
        let is_same = |entry: &&StreamEvent| {
            (entry.owner, entry.stream, entry.completion) == (owner, key, completion)
        };
        if let Some(entry) = self.0.iter().find(is_same) {
            return entry.event.record(stream);
        }
        self.is_empty()?;
        let _current = owner.context.enter()?;
        // SAFETY: the event is used only while its context exists.
        let event = unsafe { Event::new(false) }?;
        event.record(stream)?;
        self.0.push(StreamEvent {
            owner,
            stream: key,
            completion,
            event: ManuallyDrop::new(event),
        });
        Ok(())
    }

    pub fn is_empty(&mut self) -> Result<bool> {
        for index in (0..self.0.len()).rev() {
            if !self.0[index].owner.exists() || self.0[index].event.is_complete()? {
                self.0.swap_remove(index);
            }
        }
        Ok(self.0.is_empty())
    }

    /// Waits for the pending work, provided that all of it is independent. On a timeout it returns
    /// false, and reclassifies that work as possibly waiting for the host.
    pub fn wait(&mut self, timeout: Duration) -> Result<bool> {
        let started = Instant::now();
        while !self.is_empty()?
            && self.0.iter().all(|entry| entry.completion == Completion::Independent)
        {
            match started.elapsed() {
                waited if waited < YIELD_TIME => thread::yield_now(),
                waited if waited < timeout => thread::sleep(YIELD_TIME / 10),
                _ => {
                    self.0
                        .iter_mut()
                        .for_each(|entry| entry.completion = Completion::MayWaitForHost);
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
