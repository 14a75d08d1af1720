//! Gathers events in any order, and links them into a `Trace`.

use std::{cmp::Reverse, hash::Hash};

use busway_data::trace::{Activity, Call, CallKind, Name, NamedRange, Trace, Work};
use foldhash::HashMap;

/// Later than any clock, and early enough that no sum of times overflows.
const LATEST: i64 = 1 << 62;
/// A year.
const LONGEST: i64 = 1 << 55;

/// A process, and a number that ties one of its calls to the work that it issued.
pub type Correlation = Option<(u64, u64)>;

/// The kinds of scope that can enclose a call, from the least specific to the most.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Range,
    Operator,
    Function,
}

struct Frame {
    start: i64,
    end: i64,
    thread: u32,
    name: Name,
    scope: Scope,
}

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
    frames: Vec<Frame>,
}

pub fn span(start: i64, duration: u64) -> [i64; 2] {
    [start, start.saturating_add_unsigned(duration)]
}

fn numbered<K: Hash + Eq>(numbers: &mut HashMap<K, u32>, key: K) -> u32 {
    let next = numbers.len() as u32;
    *numbers.entry(key).or_insert(next)
}

impl Builder {
    pub fn name(&mut self, text: &str) -> Name {
        self.names.get(text).copied().unwrap_or_else(|| numbered(&mut self.names, text.into()))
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

    pub fn call(
        &mut self,
        time: [i64; 2],
        thread: (u64, u64),
        kind: CallKind,
        correlation: Correlation,
    ) {
        self.call_at(None, time, thread, kind, correlation);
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
            let thread = numbered(&mut self.threads, thread);
            self.calls
                .push((Call { start: time[0], end: time[1], thread, kind, site }, correlation));
        }
    }

    pub fn scope(&mut self, time: [i64; 2], thread: (u64, u64), name: &str, scope: Scope) {
        if self.check_time(time) {
            let ([start, end], name) = (time, self.name(name));
            self.frames.push(Frame {
                start,
                end,
                thread: numbered(&mut self.threads, thread),
                name,
                scope,
            });
            if scope == Scope::Range {
                self.trace.ranges.push(NamedRange { start, end, name });
            }
        }
    }

    pub fn finish(mut self) -> Trace {
        self.trace.names = vec![String::new(); self.names.len()];
        self.names
            .iter()
            .for_each(|(text, &name)| self.trace.names[name as usize] = text.to_string());
        self.calls.sort_by_key(|call| call.0.start);
        self.find_sites();
        // A runtime call starts before the driver call inside it, and is the one that is kept.
        let by_correlation: HashMap<_, _> = self
            .calls
            .iter()
            .enumerate()
            .rev()
            .filter_map(|(index, call)| Some((call.1?, index as u32)))
            .collect();
        let is_collective =
            |name: &String| ["nccl", "rccl"].iter().any(|library| name.contains(library));
        let collectives: Vec<_> = self.trace.names.iter().map(is_collective).collect();
        let linked = |(mut activity, correlation): (Activity, Correlation)| {
            activity.call = correlation.and_then(|id| by_correlation.get(&id).copied());
            activity.site =
                activity.call.map_or(activity.site, |call| self.calls[call as usize].0.site);
            if activity.kind == Work::Kernel && collectives[activity.name as usize] {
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

    /// A call's site is the innermost function, or else range, and the outermost operator around it.
    fn find_sites(&mut self) {
        self.frames.sort_unstable_by_key(|frame| (frame.start, Reverse(frame.end)));
        let mut frames = self.frames.iter().peekable();
        let mut open: Vec<[Vec<&Frame>; 3]> = vec![Default::default(); self.threads.len()];
        let mut sites = HashMap::default();
        for (call, _) in self
            .calls
            .iter_mut()
            .filter(|call| call.0.kind != CallKind::Launch && call.0.site.is_none())
        {
            let close = |stack: &mut Vec<&Frame>, time| {
                while stack.pop_if(|frame| frame.end <= time).is_some() {}
            };
            while let Some(frame) = frames.next_if(|frame| frame.start <= call.start) {
                let stack = &mut open[frame.thread as usize][frame.scope as usize];
                close(stack, frame.start);
                stack.push(frame);
            }
            let stacks = &mut open[call.thread as usize];
            stacks.iter_mut().for_each(|stack| close(stack, call.start));
            let [ranges, operators, functions] = stacks;
            let parts = [functions.last().or(ranges.last()), operators.first()]
                .map(|frame| frame.map(|frame| frame.name));
            call.site = (parts != [None; 2]).then(|| {
                *sites.entry(parts).or_insert_with(|| {
                    let words: Vec<_> =
                        parts.iter().flatten().map(|&name| self.trace.name(name)).collect();
                    self.trace.names.push(words.join(", in "));
                    self.trace.names.len() as Name - 1
                })
            });
        }
    }
}
