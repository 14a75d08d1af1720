//! The NVIDIA driver's lines in the kernel's log, which a bug report includes.

use busway_data::machine::pci_address;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    FellOffTheBus,
    DidNotStart,
}

const MESSAGES: [(&str, Failure); 3] = [
    ("fallen off the bus", Failure::FellOffTheBus),
    ("RmInitAdapter failed", Failure::DidNotStart),
    ("rm_init_adapter failed", Failure::DidNotStart),
];

/// The GPU that a line says has failed. An Xid names it without its function.
pub fn failure(line: &str) -> Option<(String, Failure)> {
    let (_, message) = line.split_once("NVRM:")?;
    let (before, failure) = MESSAGES
        .iter()
        .find_map(|&(text, failure)| Some((message.split_once(text)?.0, failure)))?;
    let address = before.split(' ').find_map(|word| {
        let word =
            word.trim_start_matches(['(', 'P', 'C', 'I', ':']).trim_end_matches([')', ':', ',']);
        pci_address(word).or_else(|| pci_address(&format!("{word}.0")))
    });
    Some((address?, failure))
}
