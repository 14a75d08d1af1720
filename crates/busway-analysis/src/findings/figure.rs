//! A rate that the user typed.

use busway_data::{Link, Rate};

use super::{Finding, Subject, Verdict::*, rate};
use crate::{figure::Memory, percent};

/// A kernel below this share of the memory bus is not limited by it.
const BUSY_MEMORY: f64 = 0.5;

/// A download into fresh pages, the slowest kind, reaches about twice this.
const SLOWEST_PAGEABLE: Rate = Rate(0.5);

const USE_RUN: (&str, &str) = ("For pageable memory, with no code change", "busway run -- COMMAND");

/// Whether the figure is, or can only be, that of the GPU's own memory.
pub fn is_of_device_memory(subject: &Subject<'_>) -> bool {
    subject.figure.is_some_and(|figure| match (figure.memory, subject.gpu.memory_bus) {
        (Some(memory), _) => memory == Memory::Device,
        (None, Some(bus)) => {
            subject.link.is_none()
                && (figure.rate > Link::FASTEST.rate()
                    || figure.rate.0 > BUSY_MEMORY * bus.rate().0)
        }
        (None, None) => false,
    })
}

pub fn find(subject: &Subject<'_>) -> Vec<Finding> {
    let Some(figure) = subject.figure else { return Vec::new() };
    if is_of_device_memory(subject) {
        return Vec::from_iter(against_device_memory(subject));
    }
    let rate = figure.rate;
    let mut findings = Vec::from_iter(subject.gpu.memory_bus.map(|bus| {
        let verdict = if subject.link.is_some() { Healthy } else { CannotTell };
        let headline = format!("{} ({}) is the wrong ceiling for {rate}: it is that of the GPU's own memory.", bus.rate(), bus.formula());
        let detail = "A copy between host and GPU crosses PCIe, whatever the memory bus's width. From pageable memory it reaches only a part of even that.";
        Finding::new("wrong-ceiling", verdict, headline, detail)
    }));
    let Some(link) = subject.link else {
        let headline = format!("{rate} cannot be judged without the link.");
        let finding = findings.pop().unwrap_or_else(|| {
            Finding::new("no-link", CannotTell, headline, "Give the PCIe generation and lanes.")
        });
        let finding = finding.fix(
            "Name the link",
            format!("busway check --rate {}GB/s --link gen3x16", rate.0 as f32),
        );
        return vec![if figure.memory == Some(Memory::Pinned) {
            finding
        } else {
            finding.fix(USE_RUN.0, USE_RUN.1)
        }];
    };

    let share = link.share_of(rate);
    let headline = format!("{rate} is {} of {link}'s {}", percent(share), link.rate());
    findings.extend(match (figure.memory, figure.bytes) {
        _ if share > 1.0 => rate::misfit(subject, link, rate),
        _ if share >= Link::SUSPECT => {
            let headline = format!("{link} is often sold as {} GB/s, which counts both directions.", link.advertised_gb_per_s());
            Some(Finding::new("both-directions", Healthy, headline, "One copy uses one direction, and packet headers take a tenth to a quarter of that."))
        }
        (_, Some(bytes)) if bytes < Link::FILLING_COPY => {
            let headline = format!("{headline}, but a copy of {bytes} is too short to fill a link.");
            Some(Finding::new("short-copy", CannotTell, headline, "Each copy costs several microseconds. Time one of 64 MiB or more."))
        }
        (None | Some(Memory::Pageable), _) if rate < SLOWEST_PAGEABLE => {
            let detail = "The timing may include the start of CUDA, many small copies, or a wait for earlier work. Time one large copy between two synchronisations.";
            Some(Finding::new("slow-link", CannotTell, format!("{headline}, too low even for pageable memory."), detail).fix("Measure it", "busway check"))
        }
        (Some(Memory::Pageable), _) => {
            let detail = "The driver copies pageable memory through a buffer on one thread. This says nothing against the link.";
            Some(Finding::new("pageable", Limited, format!("{headline}, which is usual for pageable memory."), detail).fix(USE_RUN.0, USE_RUN.1))
        }
        (Some(_), _) => rate::misfit(subject, link, rate),
        (None, _) => {
            let detail = format!("Say which with --memory pinned or --memory pageable.{}", rate::lesser_links(link, rate));
            let headline = format!("{headline}: too low for pinned memory, but usual for pageable.");
            Some(Finding::new("unknown-memory", CannotTell, headline, detail).fix(USE_RUN.0, USE_RUN.1))
        }
    });
    findings
}

fn against_device_memory(subject: &Subject<'_>) -> Option<Finding> {
    let rate = subject.figure?.rate;
    let Some(bus) = subject.gpu.memory_bus else {
        let headline = format!("{rate} cannot be judged without the memory bus.");
        return Some(Finding::new(
            "no-memory-bus",
            CannotTell,
            headline,
            "Give --memory-clock and --bus-width.",
        ));
    };
    let share = rate.0 / bus.rate().0;
    let headline = format!(
        "{rate} is {} of device memory's {} ({}).",
        percent(share),
        bus.rate(),
        bus.formula()
    );
    match share {
        1.0.. => {
            let detail = "The data fitted in the GPU's cache, or the clock is misread: give the data rate, such as --memory-clock 14Gbps.";
            Some(Finding::new("impossible-rate", CannotTell, headline, detail))
        }
        ..BUSY_MEMORY => {
            let detail = "A copy reads and writes each byte, so count it twice. Otherwise the kernel's access pattern is the limit.";
            Some(Finding::new("slow-device-memory", Limited, headline, detail))
        }
        _ => None,
    }
}
