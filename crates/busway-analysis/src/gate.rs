//! Conditions that a scheduler can hold a machine to.

use std::str::FromStr;

use busway_data::Link;

use crate::{Verdict, check::Check};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Healthy,
    /// For hardware that is limited by design.
    NotFaulty,
    Link(Link),
    GpuCount(usize),
}

impl FromStr for Gate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_lowercase().replace([' ', '_'], "-").as_str() {
            "healthy" => Ok(Self::Healthy),
            "not-faulty" => Ok(Self::NotFaulty),
            _ => text
                .parse()
                .map(Self::Link)
                .or(Err("write healthy, not-faulty, or a link such as gen4x16")),
        }
    }
}

impl Gate {
    /// Each way in which the machine fails this gate. None holds unless the whole machine was checked.
    pub fn failures(self, check: &Check) -> Vec<String> {
        let no_gpus = check.gpus.is_empty().then(|| "The input shows no GPU.".to_owned());
        let unchecked = check.unchecked().chain(no_gpus);
        let unchecked =
            unchecked.map(|reason| format!("no gate passes on part of a machine. {reason}"));
        self.own_failures(check).into_iter().chain(unchecked).collect()
    }

    fn own_failures(self, check: &Check) -> Vec<String> {
        if let Self::GpuCount(expected) = self {
            let found = check.gpus.len();
            return Vec::from_iter(
                (found != expected).then(|| format!("expected {expected} GPUs, and found {found}")),
            );
        }
        let failures = check.gpus.iter().filter_map(|gpu| {
            let reason = match (self, gpu.link) {
                (Self::Healthy, _) if gpu.verdict != Verdict::Healthy => {
                    format!("is not healthy ({})", gpu.verdict.id())
                }
                (Self::NotFaulty, _) if gpu.verdict == Verdict::Faulty => "is faulty".to_owned(),
                (Self::Link(wanted), Some(link)) if !link.is_at_least(wanted) => {
                    format!("has {link}, not {wanted}")
                }
                (Self::Link(wanted), link) if link.is_none() || !gpu.shows(wanted) => {
                    format!("cannot be shown to have {wanted}")
                }
                _ => return None,
            };
            Some(format!("{} {reason}", gpu.gpu.label()))
        });
        failures.collect()
    }
}

impl crate::check::GpuCheck {
    /// With the slot hidden, a card's own capability proves nothing.
    fn shows(&self, wanted: Link) -> bool {
        let best_by_driver = self.gpu.driver_view.and_then(|view| view.best);
        let seen = self.path.state.and_then(|state| {
            Link::new(best_by_driver.unwrap_or(state).generation(), state.width())
        });
        let lacks_lanes = |finding: &crate::Finding| {
            finding.id == "idle-link" && finding.verdict == Verdict::CannotTell
        };
        (self.path.ceiling.is_some() && !self.findings.iter().any(lacks_lanes))
            || seen.is_some_and(|seen| seen.is_at_least(wanted))
    }
}
