//! What the input does not show.

use busway_analysis::findings::{Hidden, VisibilityFinding};

use super::commands::{CHECK, CHECK_FULL_DUMP};
use crate::message::Message;

pub fn message(finding: &VisibilityFinding) -> Message {
    let partial_dump = |headline| {
        let detail =
            "A narrower slot or uplink could be hidden. It takes every device's entry, in full.";
        Message::new(headline, detail).fix("See all of it", CHECK_FULL_DUMP)
    };
    match finding.hidden {
        Hidden::VirtualMachine { has_rate } => Message::new(
            "This is a virtual machine, which hides the path above the GPU.",
            "The host's slot, switches, NUMA placement and error counters are out of sight, so only a measured rate can judge the path.",
        )
        .fix_if(!has_rate, "Measure it, in that machine", CHECK),
        Hidden::AccessDenied => Message::new(
            "lspci ran without root, so it shows no links.",
            "Its capabilities say <access denied>.",
        )
        .fix("Run it again", CHECK_FULL_DUMP),
        Hidden::SlotNotGiven => Message::new(
            "Only the card is known, and its slot may be slower.",
            "Add --slot, such as --slot gen3x16.",
        ),
        Hidden::PartialPath => partial_dump("The input does not show the whole path to the CPU."),
        Hidden::NoLink => partial_dump("The input shows no link for this GPU."),
    }
}
