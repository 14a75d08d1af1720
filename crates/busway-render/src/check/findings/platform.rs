//! Limits of the system around the GPU.

use busway_analysis::findings::{PinningCap, PlatformFinding};
use busway_data::Bytes;

use crate::message::Message;

pub fn message(finding: &PlatformFinding) -> Message {
    match *finding {
        PlatformFinding::PinningCap { size, cause } => pinning_cap(size, cause),
        PlatformFinding::FewCores { usable, all } => Message::new(
            format!("This process may use {usable} of {all} cores."),
            "Pageable copies under busway run need about one core for each 5 GB/s of throughput.",
        ),
        PlatformFinding::SmallPayload => Message::new(
            "The PCIe maximum payload size on this path is 128 bytes.",
            "That costs about a tenth of the throughput. The firmware sets it to suit the least capable device under the same root port.",
        ),
        PlatformFinding::InUse => Message::new(
            "Another program is using this GPU, so no copies were timed.",
            "The link is judged by what its ports report.",
        )
        .fix("Measure anyway", "busway check --load-busy"),
    }
}

fn pinning_cap(size: Bytes, cause: PinningCap) -> Message {
    let headline =
        format!("Pinning {} of host memory failed, so smaller buffers were used.", size.binary());
    let because = |detail: &str| Message::new(headline, detail);
    match cause {
        PinningCap::Wsl2 => because(
            "WSL2 caps pinned memory; the GPU's own memory is not the cause. Keep pinned buffers small.",
        ),
        PinningCap::LockLimit(limit) => {
            because(&format!("The locked-memory limit is {}.", limit.binary()))
                .fix("Raise it", "ulimit -l unlimited")
        }
        PinningCap::ContainerLimit(limit) => {
            because(&format!("The container may use {} of memory in all.", limit.binary()))
        }
        PinningCap::Unknown => {
            because("The host is short of memory, or the platform caps pinning.")
        }
    }
}
