//! What the input does not show.

use busway_analysis::findings::{Hidden, VisibilityFinding};

use super::commands::{CHECK, CHECK_FULL_DUMP};
use crate::message::Message;

pub fn message(finding: &VisibilityFinding) -> Message {
    let partial_dump = |headline| {
        let detail = "A narrower slot or uplink could be hidden. busway needs the full entry of every PCI device.";
        Message::new(headline, detail).fix("See all of it", CHECK_FULL_DUMP)
    };
    match finding.hidden {
        Hidden::VirtualMachine { has_rate } => Message::new(
            "This is a virtual machine, which hides the PCIe topology above the GPU.",
            "The host's slot, switches, NUMA placement and error counters are not visible, so the link can be judged only by measured throughput.",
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
