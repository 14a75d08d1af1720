//! `busway check`: a verdict for each GPU.

use busway_data::{
    Link, cases,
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
    /// What the input is known to lack. With any, `gpus` may not be all that the machine has.
    pub omissions: Vec<String>,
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
    /// Why it could not be read or measured, as the rest of a sentence that starts with its name.
    #[serde(skip)]
    pub unchecked: Option<String>,
}

/// Judges every GPU, by the user's own `figure` where one is given.
pub fn check(machine: &Machine, figure: Option<Figure>) -> Check {
    let gpus = machine.gpus.iter().map(|gpu| check_gpu(machine, gpu, figure)).collect();
    Check {
        gpus,
        host: machine.host.clone(),
        figure,
        omissions: machine.omissions().cloned().collect(),
    }
}

impl Check {
    /// Each part of the machine that could not be read or measured, in a sentence.
    pub fn unchecked(&self) -> impl Iterator<Item = String> {
        let of_gpu =
            |gpu: &GpuCheck| Some(format!("{} {}.", gpu.gpu.label(), gpu.unchecked.as_ref()?));
        self.omissions.iter().cloned().chain(self.gpus.iter().filter_map(of_gpu))
    }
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
        unchecked: unchecked(&subject),
        findings,
        link,
        path,
    }
}

fn unchecked(subject: &Subject<'_>) -> Option<String> {
    let Subject { machine, gpu, .. } = subject;
    let own_port = gpu.path.last();
    let failure = machine.failures.iter().find(|failure| {
        failure.key.gpu == Some(gpu.index)
            && [cases::UP_PINNED, cases::DOWN_PINNED].contains(&failure.key.case.as_str())
    });
    let shows_link = own_port.is_some_and(|port| port.capability.is_some())
        || gpu.driver_view.is_some_and(|view| view.state.is_some())
        || machine.rate(cases::UP_PINNED, Some(gpu.index)).is_some();
    // A GPU with no address is one that the user described.
    let needs_link = gpu.address.is_some() && !gpu.shares_host_memory;
    match failure {
        _ if gpu.fell_off_the_bus || own_port.is_some_and(|port| port.is_silent) => {
            Some("may have fallen off the bus".to_owned())
        }
        Some(failure) => Some(format!("could not be measured: {}", failure.reason)),
        None => (needs_link && !shows_link).then(|| "has no link that could be read".to_owned()),
    }
}
