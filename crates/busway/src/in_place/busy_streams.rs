//! Whether a short upload should wait briefly for a busy stream.
//!
//! A stream is still busy just after a staged copy. With no wait, one such copy would make all later ones
//! staged too. But the wait is wasted on a stream that is usually busy.

/// Of the uploads on such a stream, one in this many still waits, which adds under 2% to their calls.
const WAITS_EVERY: u32 = 64;

#[derive(Default)]
pub struct BusyStreams {
    /// It rises when an upload finds its stream busy, and falls when one does not.
    level: u32,
    total: u32,
}

impl BusyStreams {
    pub fn should_wait(&self) -> bool {
        self.level < 3 || self.total.is_multiple_of(WAITS_EVERY)
    }

    pub fn note(&mut self, was_busy: bool) {
        self.level = if was_busy { 12.min(self.level + 2) } else { self.level.saturating_sub(1) };
        self.total = self.total.wrapping_add(was_busy.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_waits_are_wasted_on_a_stream_that_is_often_busy() {
        for period in [2, 4, 1000] {
            let mut streams = BusyStreams::default();
            let is_wasted = |index: &u32| {
                let (waits, is_busy) = (streams.should_wait(), !index.is_multiple_of(period));
                streams.note(is_busy);
                waits && is_busy
            };
            assert!((3..25).contains(&(0..1000).filter(is_wasted).count()), "{period}");
        }
    }
}
