//! `busway check`: a verdict for each GPU.

use busway_data::{
    Link, MemoryBus, Rate, cases,
    machine::{Gpu, Host, Machine},
};

use crate::{
    Verdict,
    figure::{Figure, Memory},
    findings::{self, Context, Finding},
    path::Path,
    throughput::{Throughput, throughputs},
};

#[derive(Debug, Clone, PartialEq)]
pub struct Check {
    pub gpus: Vec<GpuCheck>,
    pub host: Host,
    pub figure: Option<Figure>,
    /// What the importer found missing from the input. If there are any, `gpus` may be incomplete.
    pub omissions: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct GpuCheck {
    pub index: usize,
    pub address: Option<String>,
    pub name: Option<String>,
    pub verdict: Verdict,
    pub summary: Summary,
    /// The most severe comes first.
    pub findings: Vec<Finding>,
    /// The link that limits copies, as far as it is known.
    pub link: Option<Link>,
    pub path: Path,
    pub throughputs: Vec<Throughput>,
    pub gpu: Gpu,
    pub unchecked: Option<UncheckedReason>,
}

/// The reason for a verdict. Every variant but `Problem` explains a healthy one.
#[derive(Debug, Clone, PartialEq)]
pub enum Summary {
    /// The most severe finding.
    Problem(Finding),
    DeviceMemory {
        rate: Rate,
        bus: MemoryBus,
    },
    SharesHostMemory,
    /// The throughput matches the link. It is the user's figure, or else that of pinned copies.
    Throughput {
        rate: Rate,
        link: Link,
        is_figure: bool,
    },
    /// No copies were timed. The link runs at the card's best, or can train to it.
    BestLink {
        link: Link,
        is_trained: bool,
    },
    NothingFound,
}

/// A part of a machine that could not be read or measured.
#[derive(Debug, Clone, PartialEq)]
pub enum Unchecked {
    Omission(String),
    Gpu { label: String, reason: UncheckedReason },
}

#[derive(Debug, Clone, PartialEq)]
pub enum UncheckedReason {
    OffTheBus,
    DidNotStart,
    /// Pinned copies failed with this error.
    NotMeasured(String),
    NoLink,
}

/// Checks every GPU, using the user's own `figure` if there is one.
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
    pub fn unchecked(&self) -> impl Iterator<Item = Unchecked> {
        let of_gpu = |gpu: &GpuCheck| {
            Some(Unchecked::Gpu { reason: gpu.unchecked.clone()?, label: gpu.gpu.label() })
        };
        let omissions = self.omissions.iter().cloned().map(Unchecked::Omission);
        omissions.chain(self.gpus.iter().filter_map(of_gpu))
    }
}

fn check_gpu(machine: &Machine, gpu: &Gpu, figure: Option<Figure>) -> GpuCheck {
    let path = Path::of(gpu, &machine.host);
    let link = path.effective_link(gpu);
    let context = Context { machine, gpu, path: &path, link, figure };
    let findings = findings::all(&context);
    let worst = findings.first().filter(|finding| finding.is_problem());
    GpuCheck {
        index: gpu.index,
        address: gpu.address.clone(),
        name: gpu.name.clone(),
        verdict: worst.map_or(Verdict::Healthy, Finding::verdict),
        summary: worst.cloned().map_or_else(|| why_healthy(&context), Summary::Problem),
        throughputs: throughputs(machine, gpu, link),
        gpu: gpu.clone(),
        unchecked: why_unchecked(&context),
        findings,
        link,
        path,
    }
}

fn why_healthy(context: &Context<'_>) -> Summary {
    let of_device = context.figure.filter(|_| context.is_figure_of_device_memory());
    if let Some((figure, bus)) = of_device.zip(context.gpu.memory_bus) {
        return Summary::DeviceMemory { rate: figure.rate, bus };
    }
    let figure = context.figure.filter(|figure| figure.memory != Some(Memory::Device));
    match (context.link, figure.map(|figure| figure.rate).or(context.pinned_rate())) {
        _ if context.gpu.shares_host_memory => Summary::SharesHostMemory,
        (Some(link), Some(rate)) => Summary::Throughput { rate, link, is_figure: figure.is_some() },
        (Some(link), None) => {
            Summary::BestLink { link, is_trained: context.path.state == Some(link) }
        }
        (None, _) => Summary::NothingFound,
    }
}

fn why_unchecked(context: &Context<'_>) -> Option<UncheckedReason> {
    let Context { machine, gpu, .. } = context;
    let own_port = gpu.path.last();
    let failure = machine.failures.iter().find(|failure| {
        failure.key.gpu == Some(gpu.index) && cases::is_pinned_copy(&failure.key.case)
    });
    let shows_link = own_port.is_some_and(|port| port.capability.is_some())
        || gpu.driver_view.is_some_and(|view| view.state.is_some())
        || context.rate(cases::UP_PINNED).is_some();
    // A GPU with no address is one that the user described.
    let needs_link = gpu.address.is_some() && !gpu.shares_host_memory;
    match failure {
        _ if gpu.fell_off_the_bus || own_port.is_some_and(|port| port.is_silent) => {
            Some(UncheckedReason::OffTheBus)
        }
        _ if gpu.did_not_start => Some(UncheckedReason::DidNotStart),
        Some(failure) => Some(UncheckedReason::NotMeasured(failure.reason.clone())),
        None => (needs_link && !shows_link).then_some(UncheckedReason::NoLink),
    }
}
