//! The program's work that the GPUs may not have finished, which is known without blocking.

use std::{
    mem::ManuallyDrop,
    thread,
    time::{Duration, Instant},
};

use busway_cuda::{Context, Error, Event, Result, StreamRef, sys::CUresult};

use crate::thread_id;

/// Polling pauses once a wait is this old.
const SPIN: Duration = Duration::from_micros(500);

/// A context that may be destroyed behind our back, and its handle used for another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub context: Context,
    id: u64,
}

impl Place {
    pub fn of(stream: StreamRef<'_>) -> Result<Self> {
        let none =
            Error::Call { function: "cuStreamGetCtx", code: CUresult::CUDA_ERROR_INVALID_CONTEXT };
        let context = stream.context()?.ok_or(none)?;
        Ok(Self { context, id: context.id()? })
    }

    pub fn exists(self) -> bool {
        self.context.id() == Ok(self.id)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ends {
    ByItself,
    /// Perhaps only after something that the program has yet to do.
    Someday,
}

struct Mark {
    place: Place,
    /// With the thread, for the stream that each has of its own.
    stream: (usize, u32),
    ends: Ends,
    /// It goes with its context.
    event: ManuallyDrop<Event>,
}

impl Drop for Mark {
    fn drop(&mut self) {
        if self.place.exists() {
            // SAFETY: this is the event's last use.
            unsafe { ManuallyDrop::drop(&mut self.event) };
        }
    }
}

/// At most two marks for each stream.
#[derive(Default)]
pub struct Pending(Vec<Mark>);

impl Pending {
    /// Notes that the stream has just been given work.
    pub fn mark(&mut self, stream: StreamRef<'_>, ends: Ends) -> Result<()> {
        let thread = if stream == StreamRef::PER_THREAD { thread_id::current() } else { 0 };
        let (place, key) = (Place::of(stream)?, (stream.as_raw() as usize, thread));
        let is_same = |mark: &&Mark| (mark.place, mark.stream, mark.ends) == (place, key, ends);
        if let Some(mark) = self.0.iter().find(is_same) {
            return mark.event.record(stream);
        }
        self.is_empty()?;
        let _current = place.context.enter()?;
        // SAFETY: the event is used only while its context exists.
        let event = unsafe { Event::new(false) }?;
        event.record(stream)?;
        self.0.push(Mark { place, stream: key, ends, event: ManuallyDrop::new(event) });
        Ok(())
    }

    pub fn is_empty(&mut self) -> Result<bool> {
        for index in (0..self.0.len()).rev() {
            if !self.0[index].place.exists() || self.0[index].event.is_complete()? {
                self.0.swap_remove(index);
            }
        }
        Ok(self.0.is_empty())
    }

    /// Waits for work that ends by itself, unless there is other work too. Gives false if its patience
    /// ran out, and then expects no more of that work.
    pub fn wait(&mut self, patience: Duration) -> Result<bool> {
        let started = Instant::now();
        while !self.is_empty()? && self.0.iter().all(|mark| mark.ends == Ends::ByItself) {
            match started.elapsed() {
                waited if waited < SPIN => thread::yield_now(),
                waited if waited < patience => thread::sleep(SPIN / 10),
                _ => {
                    self.0.iter_mut().for_each(|mark| mark.ends = Ends::Someday);
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
