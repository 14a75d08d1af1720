//! What changed between two traces of a program.

use std::collections::BTreeSet;

use super::single::Report;

#[derive(Debug, Clone, PartialEq)]
pub struct BeforeAfter {
    /// These three lists hold the ids of findings.
    pub fixed: Vec<&'static str>,
    pub remaining: Vec<&'static str>,
    pub new: Vec<&'static str>,
    pub before: Report,
    pub after: Report,
}

impl BeforeAfter {
    pub fn new(before: Report, after: Report) -> Self {
        let [was, is] = [&before, &after].map(|report| {
            let mut seen = BTreeSet::new();
            Vec::from_iter(report.findings.iter().map(|it| it.id()).filter(|id| seen.insert(*id)))
        });
        let (remaining, fixed) = was.iter().partition(|id| is.contains(id));
        let new = is.into_iter().filter(|id| !was.contains(id)).collect();
        Self { fixed, remaining, new, before, after }
    }
}
