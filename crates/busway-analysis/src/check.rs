//! `busway check`: a verdict for each GPU.

use busway_data::{
    Link,
    machine::{Gpu, Host, Machine},
};
use serde::Serialize;

use crate::{
    Finding, Verdict,
    figure::Figure,
    findings::{self, Subject},
    ladder::{Rung, ladder},
    path::Path,
};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Check {
    pub gpus: Vec<GpuCheck>,
    pub host: Host,
    pub figure: Option<Figure>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct GpuCheck {
    pub index: usize,
    pub address: Option<String>,
    pub name: Option<String>,
    pub verdict: Verdict,
    /// The verdict's reason, in a sentence.
    pub summary: String,
    /// Gravest first.
    pub findings: Vec<Finding>,
    /// The link that copies meet, as far as is known.
    pub link: Option<Link>,
    #[serde(flatten)]
    pub path: Path,
    pub ladder: Vec<Rung>,
    #[serde(skip)]
    pub gpu: Gpu,
}

/// Judges every GPU, by the user's own `figure` where one is given.
pub fn check(machine: &Machine, figure: Option<Figure>) -> Check {
    let gpus = machine.gpus.iter().map(|gpu| check_gpu(machine, gpu, figure)).collect();
    Check { gpus, host: machine.host.clone(), figure }
}

fn check_gpu(machine: &Machine, gpu: &Gpu, figure: Option<Figure>) -> GpuCheck {
    let path = Path::of(gpu, &machine.host);
    let link = path.in_effect(gpu);
    let subject = Subject { machine, gpu, path: &path, link, figure };
    let findings = findings::all(&subject);
    let gravest = findings.first().filter(|finding| finding.verdict != Verdict::Healthy);
    GpuCheck {
        index: gpu.index,
        address: gpu.address.clone(),
        name: gpu.name.clone(),
        verdict: gravest.map_or(Verdict::Healthy, |finding| finding.verdict),
        summary: gravest
            .map_or_else(|| findings::all_is_well(&subject), |finding| finding.headline.clone()),
        ladder: ladder(machine, gpu, link),
        gpu: gpu.clone(),
        findings,
        link,
        path,
    }
}
