//! Faults a download's fresh pages in parallel, ahead of the bytes that will fill them.

use std::ops::Range;

use busway_host::workers::{JobQueue, Task, Workers};

pub struct Prefault<'w> {
    range: Range<usize>,
    /// `None` once there is nothing to fault.
    jobs: Option<JobQueue<'w>>,
}

impl<'w> Prefault<'w> {
    /// Does nothing unless the range `is_fresh`.
    pub fn new(workers: &'w Workers, range: Range<usize>, is_fresh: bool) -> Self {
        Self { range, jobs: is_fresh.then(|| JobQueue::acquire(workers)).flatten() }
    }

    /// For a download of `len` bytes that are not in one range.
    pub fn none(len: usize) -> Self {
        Self { range: 0..len, jobs: None }
    }

    pub fn is_done(&self) -> bool {
        self.jobs.is_none()
    }

    /// Has workers fault the pages before `limit`, and returns how many bytes are ready.
    pub fn advance(&mut self, limit: usize) -> usize {
        let len = self.range.len();
        let Some(jobs) = &mut self.jobs else { return len };
        let populated = jobs.finished();
        // SAFETY: populating touches no contents.
        unsafe { jobs.release(limit.min(len), |offset| Task::populate(&self.range, offset)) };
        if populated == len {
            self.jobs = None;
        }
        populated
    }

    /// Faults some pages on this thread, and says whether any were waiting.
    pub fn help(&self) -> bool {
        self.jobs.as_ref().is_some_and(JobQueue::help)
    }
}
