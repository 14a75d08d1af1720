//! Pass-or-fail conditions on a machine, for schedulers and scripts.

use std::str::FromStr;

use busway_data::Link;

use crate::{
    Verdict,
    check::{Check, GpuCheck, Unchecked},
    findings::Finding,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Healthy,
    /// This also passes hardware that is limited by design.
    NotFaulty,
    Link(Link),
    GpuCount(usize),
}

/// The text is neither a gate's name nor a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct UnknownGate;

#[derive(Debug, Clone, PartialEq)]
pub enum GateFailure {
    GpuCount { expected: usize, found: usize },
    Gpu { label: String, reason: GpuFailure },
    Unchecked(Unchecked),
    NoGpus,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GpuFailure {
    NotHealthy(Verdict),
    Faulty,
    SlowerLink { link: Link, wanted: Link },
    UnprovenLink(Link),
}

impl FromStr for Gate {
    type Err = UnknownGate;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_lowercase().replace([' ', '_'], "-").as_str() {
            "healthy" => Ok(Self::Healthy),
            "not-faulty" => Ok(Self::NotFaulty),
            _ => text.parse().map(Self::Link).or(Err(UnknownGate)),
        }
    }
}

impl Gate {
    /// Every way in which the machine fails this gate. No gate passes on a partly checked machine.
    pub fn failures(self, check: &Check) -> Vec<GateFailure> {
        let found = check.gpus.len();
        let mut failures = Vec::from_iter(check.gpus.iter().filter_map(|gpu| {
            Some(GateFailure::Gpu { reason: self.failure_of(gpu)?, label: gpu.gpu.label() })
        }));
        if let Self::GpuCount(expected) = self
            && found != expected
        {
            failures.push(GateFailure::GpuCount { expected, found });
        }
        failures.extend(check.unchecked().map(GateFailure::Unchecked));
        failures.extend((found == 0).then_some(GateFailure::NoGpus));
        failures
    }

    fn failure_of(self, gpu: &GpuCheck) -> Option<GpuFailure> {
        Some(match (self, gpu.link) {
            (Self::Healthy, _) if gpu.verdict != Verdict::Healthy => {
                GpuFailure::NotHealthy(gpu.verdict)
            }
            (Self::NotFaulty, _) if gpu.verdict == Verdict::Faulty => GpuFailure::Faulty,
            (Self::Link(wanted), Some(link)) if !link.is_at_least(wanted) => {
                GpuFailure::SlowerLink { link, wanted }
            }
            (Self::Link(wanted), link) if link.is_none() || !is_proven(gpu, wanted) => {
                GpuFailure::UnprovenLink(wanted)
            }
            _ => return None,
        })
    }
}

/// When the slot is hidden, the card's own capability does not prove that it has the link.
fn is_proven(gpu: &GpuCheck, wanted: Link) -> bool {
    let best_by_driver = gpu.gpu.driver_view.and_then(|view| view.best);
    let seen = (gpu.path.state)
        .and_then(|state| Link::new(best_by_driver.unwrap_or(state).generation(), state.width()));
    let lacks_lanes = |finding: &Finding| matches!(finding, Finding::Training(link) if link.may_have_lost_lanes());
    (gpu.path.ceiling.is_some() && !gpu.findings.iter().any(lacks_lanes))
        || seen.is_some_and(|seen| seen.is_at_least(wanted))
}
