//! The NVIDIA driver's lines in the kernel's log, which a bug report includes.

use busway_data::machine::pci_address;

/// The GPU that a line says has fallen off the bus. An Xid names it without its function.
pub fn fallen_gpu(line: &str) -> Option<String> {
    let (before, _) = line.split_once("fallen off the bus")?;
    before.split_once("NVRM:")?.1.split(' ').find_map(|word| {
        let word =
            word.trim_start_matches(['(', 'P', 'C', 'I', ':']).trim_end_matches([')', ':', ',']);
        pci_address(word).or_else(|| pci_address(&format!("{word}.0")))
    })
}
