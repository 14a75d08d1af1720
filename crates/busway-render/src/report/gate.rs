//! Why `--fail-above` failed.

use busway_analysis::report::GateFailure;

use crate::message::Describe;

impl Describe for GateFailure {
    fn describe(&self) -> String {
        match self {
            Self::HasCounters => "a recording with --counters has no true span to compare with --fail-above. Record without it".to_owned(),
            Self::NoGpuWork => "there is no GPU work to compare with --fail-above".to_owned(),
            Self::AboveLimit { exposed, limit } => format!("exposed copies take {exposed:.1}% of the span, which is above {limit}%"),
            Self::Incomplete { file } => format!("{file} lacks some or all of its GPU work, so --fail-above cannot pass. Record it again"),
        }
    }
}
