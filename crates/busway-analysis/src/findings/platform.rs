//! Limits of the system around the GPU, none of which is the link's fault.

use busway_data::machine::Load;

use super::{Finding, Subject, Verdict::*};

/// With fewer cores `busway run` cannot fill a fast link.
const FEW_CORES: usize = 4;

pub fn find(subject: &Subject<'_>) -> Vec<Finding> {
    let (host, gpu, mut findings) = (&subject.machine.host, subject.gpu, Vec::new());
    if let Some(size) = host.refused_pin {
        let headline = format!(
            "Pinning {} of host memory failed, so smaller buffers were used.",
            size.binary()
        );
        let finding = |detail: String| Finding::new("pinning-cap", Healthy, headline, detail);
        findings.push(match (host.lock_limit, host.memory_limit) {
            _ if host.is_wsl2 => finding("WSL2 caps pinned memory; the GPU's own memory is not the cause. Keep pinned buffers small.".to_owned()),
            (Some(limit), _) if limit <= size => finding(format!("The locked-memory limit is {}.", limit.binary())).fix("Raise it", "ulimit -l unlimited"),
            (_, Some(limit)) => finding(format!("The container may use {} of memory in all.", limit.binary())),
            _ => finding("The host is short of memory, or the platform caps pinning.".to_owned()),
        });
    }
    if let Some((usable, all)) =
        host.usable_cores.zip(host.cores).filter(|&(usable, all)| usable < FEW_CORES.min(all))
    {
        let headline = format!("This process may use {usable} of {all} cores.");
        findings.push(Finding::new(
            "few-cores",
            Healthy,
            headline,
            "Pageable copies under busway run need about a core for each 5 GB/s.",
        ));
    }
    if gpu.path.iter().any(|port| port.max_payload == Some(128))
        && subject.path.ceiling.is_some()
        && !gpu.path.iter().any(|port| port.is_external)
    {
        let detail = "That costs about a tenth of the rate. The firmware sets it, for the weakest device under the same root port.";
        findings.push(Finding::new(
            "small-payload",
            Healthy,
            "Packets on this path carry at most 128 bytes.",
            detail,
        ));
    }
    if gpu.address.is_some()
        && host.kernel.is_some()
        && matches!(gpu.load, Load::Held | Load::Working)
    {
        let finding = Finding::new(
            "in-use",
            Healthy,
            "Another program is using this GPU, so no copies were timed.",
            "The link is judged by what its ports report.",
        );
        findings.push(finding.fix("Measure anyway", "busway check --load-busy"));
    }
    findings
}
