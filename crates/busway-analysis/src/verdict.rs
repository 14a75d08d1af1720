//! The four answers that `busway check` can give.

use serde::Serialize;

/// The variants are ordered by severity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Healthy,
    /// The hardware works as designed, but the card could do more.
    Limited,
    CannotTell,
    Faulty,
}

impl Verdict {
    pub const ALL: [Self; 4] = [Self::Healthy, Self::Limited, Self::CannotTell, Self::Faulty];

    pub fn id(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Limited => "limited",
            Self::CannotTell => "cannot-tell",
            Self::Faulty => "faulty",
        }
    }
}
