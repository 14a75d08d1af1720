//! Has launches take turns, so that each is counted alone.
//!
//! The profiler may wait for all of a context's work, or hold later work behind it. That would hang a
//! kernel which waits for a later one, and break a graph's capture. So it is touched only while the
//! process is quiet, and our own waits for that have a limit.

use std::{mem, time::Duration};

use busway_cuda::{StreamRef, cupti::Api};
use busway_data::{
    counters::Allocated,
    recording::{Counted, Record},
};
use foldhash::HashSet;

use super::{
    failure::Failure,
    meter::{Launch, Meter},
    pending::{Ends, Pending, Place},
};
use crate::{clock::now, log, sites};

/// For a kernel to end. One that takes longer may be waiting for the thread that we hold.
pub const PATIENCE: Duration = Duration::from_secs(5);

struct Range {
    place: Place,
    /// `None` once other work has got in.
    launch: Option<Launch>,
    /// Whether its thread is still in the launch.
    is_launching: bool,
}

/// What [`Turns::leave`] needs to know of a call.
#[derive(Clone, Copy)]
pub struct Ticket {
    ends: Ends,
    is_counted: bool,
}

pub struct Turns {
    api: &'static Api,
    /// Outside the recording's window, work is only kept track of.
    pub is_counting: bool,
    pub captures: usize,
    pub allocated: Allocated,
    /// Calls between their entry and their exit.
    under_way: usize,
    pending: Pending,
    /// Until it has once been in vain, a launch waits for uncounted kernels before it.
    waits_for_others: bool,
    /// The names of kernels that have outlasted our patience.
    overdue: HashSet<Box<[u8]>>,
    /// A GPU has counters for one context at a time.
    meters: Vec<Meter>,
    range: Option<Range>,
}

impl Turns {
    pub fn new(api: &'static Api) -> Self {
        Self {
            api,
            is_counting: false,
            captures: 0,
            allocated: Allocated::default(),
            under_way: 0,
            pending: Pending::default(),
            waits_for_others: true,
            overdue: HashSet::default(),
            meters: Vec::new(),
            range: None,
        }
    }

    /// Whether a thread is making a counted launch, which the others should let finish.
    pub fn is_taken(&self) -> bool {
        self.range.as_ref().is_some_and(|range| range.is_launching && range.launch.is_some())
    }

    fn is_quiet(&mut self) -> Result<bool, Failure> {
        Ok(self.under_way == 0 && self.captures == 0 && self.pending.is_empty()?)
    }

    /// Gives whether the process is quiet, and if so closes the range and writes what is due, or `all`.
    pub fn settle(&mut self, all: bool) -> Result<bool, Failure> {
        if !self.is_quiet()? {
            return Ok(false);
        }
        self.meters.retain(|meter| meter.place.exists());
        let range = self.range.take();
        for meter in &mut self.meters {
            if let Some(range) = range.as_ref().filter(|range| range.place == meter.place) {
                meter.close(range.launch)?;
            }
            if all || meter.is_due() {
                meter.write()?;
            }
        }
        Ok(true)
    }

    /// Writes everything and frees the GPUs' counters, if the process is quiet or soon will be.
    pub fn release(&mut self) -> Result<bool, Failure> {
        if !self.meters.is_empty() {
            self.wait_for_others()?;
            if self.settle(true)? {
                self.meters.clear();
            }
        }
        Ok(self.meters.is_empty())
    }

    /// The profilers are turned off if they are safe to touch, and otherwise left as they are.
    pub fn abandon(mut self) {
        if !self.is_quiet().unwrap_or(false) {
            mem::forget(mem::take(&mut self.meters));
        }
    }

    fn wait_for_others(&mut self) -> Result<(), Failure> {
        if self.waits_for_others && self.captures == 0 {
            self.waits_for_others = self.pending.wait(PATIENCE)?;
        }
        Ok(())
    }

    /// Before a call that gives a stream work: a kernel or a graph with its `name`, or else a wait.
    pub fn enter(
        &mut self,
        stream: StreamRef<'_>,
        name: Option<&[u8]>,
        correlation: u32,
    ) -> Result<Ticket, Failure> {
        let is_collective = |name: &[u8]| name.windows(4).any(|part| part == b"nccl");
        let name = name.filter(|&name| !is_collective(name) && !self.overdue.contains(name));
        let counted = name.filter(|_| self.is_counting && stream.is_green() == Ok(false));
        if counted.is_some() {
            self.wait_for_others()?;
        }
        let is_quiet = (counted.is_some() || self.range.is_some()) && self.settle(false)?;
        self.range.iter_mut().for_each(|range| range.launch = None);
        let counted = counted.filter(|_| is_quiet);
        if let Some(name) = counted {
            self.open(Place::of(stream)?, name, correlation)?;
        }
        self.under_way += 1;
        let ends = if name.is_some() { Ends::ByItself } else { Ends::Someday };
        Ok(Ticket { ends, is_counted: counted.is_some() })
    }

    fn open(&mut self, place: Place, name: &[u8], correlation: u32) -> Result<(), Failure> {
        let device = place.context.device()?;
        let mut found = self.meters.iter().position(|meter| meter.device == device);
        if let Some(other) = found.take_if(|found| self.meters[*found].place != place) {
            self.meters.swap_remove(other).write()?;
        }
        if found.is_none() {
            self.meters.push(Meter::new(self.api, place, device)?);
        }
        let index = found.unwrap_or(self.meters.len() - 1);
        let site = sites::here();
        self.meters[index].open()?;
        let launch = log::with(|log| {
            let (device, name) = (device.as_raw() as u32, log.name(name));
            log.devices.insert(device);
            let (allocated, counts) = (self.allocated, Default::default());
            (now(), Counted { device, correlation, name, site, allocated, counts })
        });
        self.range = Some(Range { place, launch, is_launching: true });
        Ok(())
    }

    /// After that call. Its `stream` is `None` if it failed.
    pub fn leave(
        &mut self,
        ticket: Ticket,
        stream: Option<StreamRef<'_>>,
        name: &[u8],
    ) -> Result<(), Failure> {
        // Should the mark fail, the process never counts as quiet again.
        stream.map(|stream| self.pending.mark(stream, ticket.ends)).transpose()?;
        self.under_way -= 1;
        let Some(range) = self.range.as_mut().filter(|_| ticket.is_counted) else { return Ok(()) };
        range.is_launching = false;
        range.launch = range.launch.filter(|_| stream.is_some());
        if !self.pending.wait(PATIENCE)? && self.overdue.insert(name.into()) {
            let warning = format!(
                "{} ran for over {} s, and may wait for later work, so its other launches are not counted.",
                String::from_utf8_lossy(&name[..name.len().min(100)]),
                PATIENCE.as_secs()
            );
            log::with(|log| log.define(&Record::Warning(warning)));
        }
        self.settle(false).map(drop)
    }
}
