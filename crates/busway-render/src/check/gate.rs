//! Why `--require` or `--expect-gpus` failed.

use busway_analysis::gate::{GateFailure, GpuFailure, UnknownGate};

use crate::message::Describe;

const PARTIAL: &str = "no gate passes on a partly checked machine.";

impl Describe for GateFailure {
    fn describe(&self) -> String {
        match self {
            Self::GpuCount { expected, found } => {
                format!("expected {expected} GPUs, and found {found}")
            }
            Self::Gpu { label, reason } => match reason {
                GpuFailure::NotHealthy(verdict) => {
                    format!("{label} is not healthy ({})", verdict.id())
                }
                GpuFailure::Faulty => format!("{label} is faulty"),
                GpuFailure::SlowerLink { link, wanted } => {
                    format!("{label} has {link}, not {wanted}")
                }
                GpuFailure::UnprovenLink(wanted) => {
                    format!("{label} cannot be shown to have {wanted}")
                }
            },
            Self::Unchecked(part) => format!("{PARTIAL} {}", part.describe()),
            Self::NoGpus => format!("{PARTIAL} The input shows no GPU."),
        }
    }
}

impl Describe for UnknownGate {
    fn describe(&self) -> String {
        "write healthy, not-faulty, or a link such as gen4x16".to_owned()
    }
}
