//! The DMAs that are still using a ring.

use std::collections::VecDeque;

use busway_cuda::{Event, Result, StreamRef};

use crate::plan::CHUNK;

/// Offsets keep rising through chained copies, so that workers can stage one copy while the DMAs of
/// the one before finish.
#[derive(Default)]
pub struct InFlightDmas {
    /// Each DMA's event, with the offset at which the DMA ends.
    ends: VecDeque<(Event, usize)>,
    spare_events: Vec<Event>,
    completed: usize,
    start: usize,
}

impl InFlightDmas {
    /// The offset at which the current copy starts.
    pub fn start(&self) -> usize {
        self.start
    }

    /// The offset up to which DMAs were complete at the last poll.
    pub fn completed(&self) -> usize {
        self.completed
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    /// Starts the next copy at offset zero, once no DMA is in flight. The events are kept for it.
    pub fn restart(&mut self) {
        (self.start, self.completed) = (0, 0);
    }

    /// Starts the next copy at a whole chunk after the last.
    pub fn advance(&mut self) {
        self.start = self.next_start();
        *self.ends.back_mut().map_or(&mut self.completed, |last| &mut last.1) = self.start;
    }

    fn next_start(&self) -> usize {
        self.ends.back().map_or(self.completed, |last| last.1).next_multiple_of(CHUNK)
    }

    /// How much of the ring a next copy would have to leave alone.
    pub fn held(&mut self) -> Result<usize> {
        self.poll()?;
        Ok(if self.ends.is_empty() { 0 } else { self.next_start() - self.completed })
    }

    /// Has `enqueue` put a DMA on the stream that ends `end` bytes into the current copy.
    pub fn push(
        &mut self,
        stream: StreamRef<'_>,
        end: usize,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the program keeps its context alive while it copies.
        let event = self.spare_events.pop().map_or_else(|| unsafe { Event::new(false) }, Ok)?;
        enqueue()?;
        event.record(stream)?;
        self.ends.push_back((event, self.start + end));
        Ok(())
    }

    pub fn poll(&mut self) -> Result<()> {
        while let Some((event, end)) = self.ends.front()
            && event.is_complete()?
        {
            self.completed = *end;
            self.spare_events.extend(self.ends.pop_front().map(|dma| dma.0));
        }
        Ok(())
    }
}
