//! A report as JSON.

use busway_analysis::report::{BeforeAfter, Finding, Hardware, Report};
use serde::Serialize;

use super::findings::{message, sites};
use crate::{
    json::{ToJson, object},
    message::{Describe, Message},
};

impl ToJson for Report {
    fn to_json(&self) -> impl Serialize {
        let finding = |finding: &Finding| {
            let Message { headline, detail, fixes } = message(finding, self.program);
            object! {
                id: finding.id(),
                saving_ns: finding.saving_ns,
                evidence: headline,
                advice: detail,
                sites: sites(finding),
                fixes: fixes,
            }
        };
        object! {
            verdict: self.verdict.id(),
            file: &self.file,
            files: self.files,
            source: self.source,
            split: self.split,
            idle: self.idle,
            no_work_cause: self.no_work.as_ref().map(Describe::describe),
            warm_up_ns: self.warm_up_ns,
            devices: &self.devices,
            ceiling: self.ceiling,
            copy_classes: &self.copy_classes,
            contents: self.contents,
            buffers: &self.buffers,
            findings: Vec::from_iter(self.findings.iter().map(finding)),
            what_if: &self.what_if,
            overlap_is_worthless: self.overlap_is_worthless,
            hardware: self.hardware.to_json(),
            history: &self.history,
            warnings: &self.warnings,
        }
    }
}

impl ToJson for Hardware {
    fn to_json(&self) -> impl Serialize {
        object! {
            name: self.interconnect.describe(),
            span_ns: self.span_ns,
            longest_span_ns: self.longest_span_ns,
        }
    }
}

impl ToJson for BeforeAfter {
    fn to_json(&self) -> impl Serialize {
        object! {
            fixed: &self.fixed,
            remaining: &self.remaining,
            new: &self.new,
            before: self.before.to_json(),
            after: self.after.to_json(),
        }
    }
}
