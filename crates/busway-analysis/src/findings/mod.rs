//! What can be wrong with a PCIe link. Each file has the type and the checks for one kind of cause.

mod context;
mod design_limits;
mod errors;
mod figure;
mod platform;
mod rate;
mod topology;
mod training;
mod visibility;

use std::cmp::Reverse;

pub(crate) use context::Context;
pub use design_limits::{DesignLimit, SlotLimit};
pub use errors::{ErrorFinding, PastError};
pub use figure::FigureFinding;
pub use platform::{PinningCap, PlatformFinding};
pub use rate::{RateFinding, RunEffect, SlowLinkCause};
pub use topology::{NodeRate, SharedPort, TopologyFinding};
pub use training::TrainingFinding;
pub use visibility::{Hidden, VisibilityFinding};

use crate::Verdict;

#[derive(Debug, Clone, PartialEq)]
pub enum Finding {
    Error(ErrorFinding),
    Training(TrainingFinding),
    DesignLimit(DesignLimit),
    Topology(TopologyFinding),
    Rate(RateFinding),
    Figure(FigureFinding),
    Platform(PlatformFinding),
    Visibility(VisibilityFinding),
}

impl Finding {
    /// The stable name that the docs, the JSON and the metrics use.
    pub fn id(&self) -> &'static str {
        self.classify().0
    }

    /// The verdict that this finding alone would give. With `Healthy` it is only a note.
    pub fn verdict(&self) -> Verdict {
        self.classify().1
    }

    pub fn is_problem(&self) -> bool {
        self.verdict() != Verdict::Healthy
    }

    fn classify(&self) -> (&'static str, Verdict) {
        match self {
            Self::Error(finding) => finding.classify(),
            Self::Training(finding) => finding.classify(),
            Self::DesignLimit(finding) => finding.classify(),
            Self::Topology(finding) => finding.classify(),
            Self::Rate(finding) => finding.classify(),
            Self::Figure(finding) => finding.classify(),
            Self::Platform(finding) => finding.classify(),
            Self::Visibility(finding) => finding.classify(),
        }
    }
}

/// Every finding about one GPU, the most severe first.
pub(crate) fn all(context: &Context<'_>) -> Vec<Finding> {
    let mut findings = Vec::new();
    findings.extend(errors::find(context).into_iter().map(Finding::Error));
    findings.extend(training::find(context).into_iter().map(Finding::Training));
    findings.extend(design_limits::find(context).into_iter().map(Finding::DesignLimit));
    findings.extend(topology::find(context).into_iter().map(Finding::Topology));
    findings.extend(rate::find(context).into_iter().map(Finding::Rate));
    findings.extend(figure::find(context).into_iter().map(Finding::Figure));
    findings.extend(platform::find(context).into_iter().map(Finding::Platform));
    let has_problem = findings.iter().any(Finding::is_problem);
    findings.extend(visibility::find(context, has_problem).map(Finding::Visibility));
    findings.sort_by_key(|finding| Reverse(finding.verdict()));
    findings
}
