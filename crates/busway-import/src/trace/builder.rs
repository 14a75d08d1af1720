//! Gathers events in any order, and links them into a `Trace`.

use std::hash::Hash;

use busway_data::{
    stacks::FrameKind,
    trace::{Activity, Call, CallKind, Name, NamedRange, PROFILER_STEP, Trace, Work},
};
use foldhash::HashMap;

use super::{
    cpp_names::{cut, is_collective},
    nesting::{self, Scope},
};

/// Later than any clock, and early enough that no sum of times overflows.
const LATEST: i64 = 1 << 62;
/// A year.
const LONGEST: i64 = 1 << 55;

/// A process, and a number that ties one of its calls to the work that it issued.
pub type Correlation = Option<(u64, u64)>;

#[derive(Default)]
pub struct Builder {
    pub trace: Trace,
    /// Events that could not be read.
    pub dropped: u64,
    names: HashMap<Box<str>, Name>,
    threads: HashMap<(u64, u64), u32>,
    streams: HashMap<(u32, u64, u64), u32>,
    pub activities: Vec<(Activity, Correlation)>,
    pub calls: Vec<(Call, Correlation)>,
    scopes: Vec<Scope>,
}

pub fn span(start: i64, duration: u64) -> [i64; 2] {
    [start, start.saturating_add_unsigned(duration)]
}

/// Numbers keys from zero, in the order that they are first seen.
pub fn numbered<K: Hash + Eq>(numbers: &mut HashMap<K, u32>, key: K) -> u32 {
    let next = numbers.len() as u32;
    *numbers.entry(key).or_insert(next)
}

impl Builder {
    pub fn name(&mut self, text: &str) -> Name {
        self.names.get(text).copied().unwrap_or_else(|| numbered(&mut self.names, text.into()))
    }

    /// Numbers a process's thread within the trace.
    pub fn thread(&mut self, thread: (u64, u64)) -> u32 {
        numbered(&mut self.threads, thread)
    }

    pub fn check_time(&mut self, [start, end]: [i64; 2]) -> bool {
        let check_time = (0..LATEST).contains(&start)
            && end.checked_sub(start).is_some_and(|len| (0..LONGEST).contains(&len));
        self.dropped += u64::from(!check_time);
        check_time
    }

    pub fn activity(
        &mut self,
        time: [i64; 2],
        device: u32,
        stream: (u64, u64),
        name: &str,
        kind: Work,
        correlation: Correlation,
    ) {
        let name = self.name(name);
        self.named_activity(time, device, stream, name, kind, correlation);
    }

    pub fn named_activity(
        &mut self,
        [start, end]: [i64; 2],
        device: u32,
        stream: (u64, u64),
        name: Name,
        kind: Work,
        correlation: Correlation,
    ) {
        if self.check_time([start, end]) {
            let stream = numbered(&mut self.streams, (device, stream.0, stream.1));
            let activity =
                Activity { start, end, device, stream, name, call: None, site: None, kind };
            self.activities.push((activity, correlation));
        }
    }

    /// A call of a function in CUDA or HIP, which is kept if it is of a kind that matters.
    pub fn call(
        &mut self,
        time: [i64; 2],
        thread: (u64, u64),
        function: &str,
        correlation: Correlation,
    ) {
        if let Some(kind) = CallKind::of(function) {
            self.note_graphs(function);
            self.call_at(None, time, thread, kind, correlation);
        }
    }

    pub fn note_graphs(&mut self, function: &str) {
        self.trace.has_graphs |= function.contains("GraphLaunch");
    }

    /// A call whose site is known.
    pub fn call_at(
        &mut self,
        site: Option<Name>,
        time: [i64; 2],
        thread: (u64, u64),
        kind: CallKind,
        correlation: Correlation,
    ) {
        if self.check_time(time) {
            let thread = self.thread(thread);
            self.calls
                .push((Call { start: time[0], end: time[1], thread, kind, site }, correlation));
        }
    }

    pub fn scope(
        &mut self,
        [start, end]: [i64; 2],
        thread: (u64, u64),
        text: &str,
        kind: FrameKind,
    ) {
        if !self.check_time([start, end]) {
            return;
        }
        if kind == FrameKind::Range {
            let name = self.name(text);
            self.trace.ranges.push(NamedRange { start, end, name });
        }
        // A step encloses everything, so it would say nothing in a stack.
        if text.starts_with(PROFILER_STEP) {
            return;
        }
        // Each site under a frame repeats its name.
        let name = self.name(cut(text));
        let thread = self.thread(thread);
        self.scopes.push(Scope { start, end, thread, name, kind });
    }

    pub fn finish(mut self) -> Trace {
        self.trace.names = vec![String::new(); self.names.len()];
        self.names
            .iter()
            .for_each(|(text, &name)| self.trace.names[name as usize] = text.to_string());
        self.calls.sort_by_key(|call| call.0.start);
        self.trace.stacks = nesting::stacks(std::mem::take(&mut self.scopes), self.threads.len());
        self.find_sites();
        // A runtime call starts before the driver call inside it, and is the one that is kept.
        let by_correlation: HashMap<_, _> = self
            .calls
            .iter()
            .enumerate()
            .rev()
            .filter_map(|(index, call)| Some((call.1?, index as u32)))
            .collect();
        let mut collectives = vec![None; self.trace.names.len()];
        let linked = |(mut activity, correlation): (Activity, Correlation)| {
            activity.call = correlation.and_then(|id| by_correlation.get(&id).copied());
            activity.site =
                activity.call.map_or(activity.site, |call| self.calls[call as usize].0.site);
            let name = activity.name as usize;
            if activity.kind == Work::Kernel
                && *collectives[name].get_or_insert_with(|| is_collective(&self.trace.names[name]))
            {
                activity.kind = Work::Collective;
            }
            activity
        };
        self.trace.activities = self.activities.into_iter().map(linked).collect();
        self.trace
            .activities
            .sort_unstable_by_key(|activity| (activity.start, activity.end, activity.stream));
        self.trace.calls = self.calls.into_iter().map(|call| call.0).collect();
        if self.dropped > 0 {
            self.trace.warn_incomplete(format!(
                "{} events could not be read, and are left out.",
                self.dropped
            ));
        }
        self.trace
    }

    /// A call's site comes from its thread's stack as the call starts.
    fn find_sites(&mut self) {
        let (sites, mut names) = (self.trace.stacks.sites(), HashMap::default());
        let calls = self.calls.iter_mut().map(|call| &mut call.0);
        for call in calls.filter(|call| call.kind != CallKind::Launch && call.site.is_none()) {
            let span = self.trace.stacks.during(call.thread, [call.start, call.start + 1]).next();
            call.site = span.map(|span| {
                *names.entry(sites[span.frame as usize]).or_insert_with_key(|site| {
                    self.trace.names.push(site.text(&self.trace));
                    self.trace.names.len() as Name - 1
                })
            });
        }
    }
}
