//! What each host thread was running, as call stacks over time.

use crate::trace::{Name, Trace};

/// An index into [`Stacks::frames`]. It stands for that frame and all its callers.
pub type FrameId = u32;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Stacks {
    /// A frame comes after its caller.
    pub frames: Vec<Frame>,
    /// Each thread's spans are sorted, and do not overlap.
    pub threads: Vec<Vec<StackSpan>>,
    /// Each thread's samples, sorted by time. Only a busway recording has them.
    pub samples: Vec<Vec<Sample>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Frame {
    pub name: Name,
    pub kind: FrameKind,
    pub caller: Option<FrameId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum FrameKind {
    /// An NVTX range or a profiler's annotation.
    Range,
    /// A function in the user's own source.
    User,
    /// A function in a framework or in Python's library.
    Library,
    /// A framework's operator, or a function built into Python.
    Operator,
    /// An operator that is there to copy or to wait.
    CopyOperator,
}

/// A time in which a thread's stack stayed the same.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct StackSpan {
    pub start: i64,
    pub end: i64,
    pub frame: FrameId,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sample {
    pub time: i64,
    /// A thread that is outside Python has no frame.
    pub frame: Option<FrameId>,
}

/// The frames of a stack that tell a user where it is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Site {
    /// The innermost of the user's functions.
    user: Option<Name>,
    range: Option<Name>,
    library: Option<Name>,
    operator: Option<Name>,
    copy_operator: Option<Name>,
}

impl Stacks {
    /// The parts of a thread's spans that lie between two times.
    pub fn during(&self, thread: u32, [from, to]: [i64; 2]) -> impl Iterator<Item = StackSpan> {
        let spans = self.threads.get(thread as usize).map_or(&[][..], Vec::as_slice);
        spans[spans.partition_point(|span| span.end <= from)..]
            .iter()
            .take_while(move |span| span.start < to)
            .map(move |&span| StackSpan {
                start: span.start.max(from),
                end: span.end.min(to),
                ..span
            })
    }

    /// Gives each frame a value that follows from its caller's, in one pass.
    pub fn inherited<T: Copy + Default>(&self, of: impl Fn(T, FrameId, &Frame) -> T) -> Vec<T> {
        let mut values = Vec::<T>::with_capacity(self.frames.len());
        for (id, frame) in (0..).zip(&self.frames) {
            let callers = frame.caller.map_or(T::default(), |caller| values[caller as usize]);
            values.push(of(callers, id, frame));
        }
        values
    }

    /// Each frame's site.
    pub fn sites(&self) -> Vec<Site> {
        self.inherited(|site: Site, _, frame| {
            let name = Some(frame.name);
            match frame.kind {
                FrameKind::Range => Site { range: name, ..site },
                FrameKind::User => Site { user: name, ..Site::default() },
                FrameKind::Library => Site { library: name, operator: None, ..site },
                FrameKind::Operator => Site { operator: name, ..site },
                FrameKind::CopyOperator => {
                    Site { copy_operator: site.copy_operator.or(name), ..site }
                }
            }
        })
    }
}

impl Site {
    /// The user's function or else a range, then the framework's function, then the operator.
    pub fn text(&self, trace: &Trace) -> String {
        let named = |name: Option<Name>| name.map(|name| trace.name(name));
        let functions = [self.user.or(self.range), self.library].into_iter().filter_map(named);
        let functions = Vec::from_iter(functions).join(" > ");
        match named(self.copy_operator.or(self.operator)) {
            Some(operator) if functions.is_empty() => operator.to_owned(),
            Some(operator) => format!("{functions}, in {operator}"),
            None => functions,
        }
    }

    pub fn is_only_a_range(&self) -> bool {
        *self == Self { range: self.range, ..Self::default() }
    }
}
