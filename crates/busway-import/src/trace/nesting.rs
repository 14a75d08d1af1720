//! Turns timed scopes into call stacks.

use std::cmp::Reverse;

use busway_data::{
    stacks::{Frame, FrameId, FrameKind, StackSpan, Stacks},
    trace::Name,
};
use foldhash::HashMap;

/// Ranges need not nest, and the end of one renumbers the frames above it. This bounds that work.
const MAX_OPEN_RANGES: usize = 32;

/// A function, operator or range, and when it ran.
#[derive(Clone, Copy)]
pub struct Scope {
    pub start: i64,
    pub end: i64,
    pub thread: u32,
    pub name: Name,
    pub kind: FrameKind,
}

/// An open scope, with what holds for it and the scopes under it.
#[derive(Clone, Copy)]
struct Open {
    scope: Scope,
    frame: FrameId,
    /// The earliest end among them.
    first_end: i64,
    /// The end of the innermost one that is not a range.
    function_end: i64,
    ranges: usize,
}

#[derive(Default)]
struct Sweep {
    frames: Vec<Frame>,
    ids: HashMap<Frame, FrameId>,
    open: Vec<Open>,
    spans: Vec<StackSpan>,
    now: i64,
}

pub fn stacks(mut scopes: Vec<Scope>, threads: usize) -> Stacks {
    scopes.sort_unstable_by_key(|it| (it.thread, it.start, Reverse(it.end), it.kind as u8));
    let (mut sweep, mut threads) = (Sweep::default(), vec![Vec::new(); threads]);
    for scopes in scopes.chunk_by(|a, b| a.thread == b.thread) {
        sweep.now = 0;
        scopes.iter().for_each(|&scope| sweep.enter(scope));
        sweep.advance(i64::MAX);
        threads[scopes[0].thread as usize] = std::mem::take(&mut sweep.spans);
    }
    Stacks { frames: sweep.frames, threads, samples: Vec::new() }
}

impl Sweep {
    fn enter(&mut self, mut scope: Scope) {
        self.advance(scope.start);
        // Rounded times make functions overlap. One that lies mostly after another is its sibling.
        while let Some(limit) = self.open.last().map(|top| top.function_end)
            && scope.kind != FrameKind::Range
            && scope.end > limit
        {
            match limit - self.now < scope.end - limit {
                true => self.advance(limit),
                false => scope.end = limit,
            }
        }
        self.push(scope);
    }

    fn push(&mut self, scope: Scope) {
        let (under, is_range) = (self.open.last().copied(), scope.kind == FrameKind::Range);
        let ranges = under.map_or(0, |under| under.ranges) + usize::from(is_range);
        if scope.end <= self.now || ranges > MAX_OPEN_RANGES {
            return;
        }
        let frame = Frame { name: scope.name, kind: scope.kind, caller: under.map(|it| it.frame) };
        let frame = *self.ids.entry(frame).or_insert_with(|| {
            self.frames.push(frame);
            self.frames.len() as FrameId - 1
        });
        let first_end = under.map_or(scope.end, |under| under.first_end.min(scope.end));
        let function_end =
            if is_range { under.map_or(i64::MAX, |under| under.function_end) } else { scope.end };
        self.open.push(Open { scope, frame, first_end, function_end, ranges });
    }

    /// Closes every scope that ends by `time`.
    fn advance(&mut self, time: i64) {
        while let Some(&top) = self.open.last() {
            let end = top.first_end.min(time);
            if end > self.now {
                match self.spans.last_mut().filter(|it| (it.end, it.frame) == (self.now, top.frame))
                {
                    Some(last) => last.end = end,
                    None => self.spans.push(StackSpan { start: self.now, end, frame: top.frame }),
                }
                self.now = end;
            }
            if top.first_end > time {
                break;
            }
            let ended = self.open.partition_point(|open| open.first_end > end);
            let above = self.open.split_off(ended + 1);
            self.open.pop();
            above.into_iter().for_each(|open| self.push(open.scope));
        }
        self.now = self.now.max(time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use FrameKind::{Range, User};

    /// Each span's end, and its stack as names from the outermost.
    fn swept(scopes: &[(i64, i64, FrameKind)]) -> Vec<(i64, String)> {
        let scope = |(name, &(start, end, kind))| Scope { start, end, thread: 0, name, kind };
        let stacks = stacks((1..).zip(scopes).map(scope).collect(), 1);
        let digits = stacks.inherited(|callers: u32, _, frame| callers * 10 + frame.name);
        stacks.threads[0].iter().map(|it| (it.end, digits[it.frame as usize].to_string())).collect()
    }

    #[test]
    fn a_range_outlives_the_function_that_opens_it() {
        let spans = swept(&[(0, 100, User), (10, 20, User), (15, 60, Range), (30, 70, User)]);
        let expected =
            [(10, "1"), (15, "12"), (20, "123"), (30, "13"), (60, "134"), (70, "14"), (100, "1")];
        assert_eq!(spans, expected.map(|(end, stack)| (end, stack.to_owned())));
    }

    #[test]
    fn rounding_makes_no_sibling_a_callee_and_no_callee_a_sibling() {
        let spans = swept(&[(0, 51, User), (50, 100, User), (60, 101, User)]);
        assert_eq!(spans, [(51, "1"), (60, "2"), (100, "23")].map(|it| (it.0, it.1.to_owned())));
    }

    #[test]
    fn staggered_ranges_make_frames_in_proportion() {
        let range = |name: u32| {
            let start = i64::from(name);
            Scope { start, end: start + 2_000, thread: 0, name, kind: Range }
        };
        let frames = stacks((0..4_000).map(range).collect(), 1).frames.len();
        assert!((MAX_OPEN_RANGES..4_000).contains(&frames), "{frames}");
    }
}
