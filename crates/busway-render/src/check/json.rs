//! A check as JSON.

use busway_analysis::{
    check::{Check, GpuCheck},
    findings::Finding,
    throughput::{Limit, Throughput},
};
use serde::Serialize;

use super::{findings::message, throughput};
use crate::{
    json::{ToJson, object},
    message::Describe,
};

impl ToJson for Check {
    fn to_json(&self) -> impl Serialize {
        object! {
            gpus: self.gpus.to_json(),
            host: &self.host,
            figure: self.figure,
            omissions: &self.omissions,
        }
    }
}

impl ToJson for GpuCheck {
    fn to_json(&self) -> impl Serialize {
        object! {
            index: self.index,
            address: &self.address,
            name: &self.name,
            verdict: self.verdict,
            summary: self.summary.describe(),
            findings: self.findings.to_json(),
            link: self.link,
            #[serde(flatten)]
            path: &self.path,
            ladder: self.throughputs.to_json(),
        }
    }
}

impl ToJson for Finding {
    fn to_json(&self) -> impl Serialize {
        object! { id: self.id(), verdict: self.verdict(), #[serde(flatten)] message: message(self) }
    }
}

impl ToJson for Throughput {
    fn to_json(&self) -> impl Serialize {
        object! {
            case: self.case,
            name: throughput::name(self.operation),
            gb_per_s: self.measured,
            limit_gb_per_s: self.limit.map(Limit::rate),
            formula: self.limit.map(throughput::formula),
        }
    }
}
