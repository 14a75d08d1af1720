//! Why a trace has no GPU work.

use busway_data::trace::{CallKind, Source, Trace};

#[derive(Debug, Clone, PartialEq)]
pub enum NoWork {
    /// The user's selection removed it all.
    NotSelected,
    /// The profiler's own warnings and errors.
    ProfilerFailed(Vec<String>),
    /// The program launched or copied, and the profiler saw none of it run.
    OnlyCalls,
    /// PyTorch's profiler saw no launch or copy.
    OnlyOperators,
    Unknown,
}

impl NoWork {
    pub fn of(trace: &Trace) -> Option<Self> {
        let issues_work =
            |kind| matches!(kind, CallKind::Launch | CallKind::AsyncCopy | CallKind::BlockingCopy);
        trace.activities.is_empty().then(|| match () {
            () if !trace.left_out.0.is_empty() => Self::NotSelected,
            () if !trace.diagnostics.is_empty() => Self::ProfilerFailed(trace.diagnostics.clone()),
            () if trace.calls.iter().any(|call| issues_work(call.kind)) => Self::OnlyCalls,
            () if trace.source == Source::Kineto && !trace.names.is_empty() => Self::OnlyOperators,
            () => Self::Unknown,
        })
    }
}
