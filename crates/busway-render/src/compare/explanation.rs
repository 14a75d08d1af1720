//! The sentences that open a comparison of two machines.

use busway_analysis::compare::{Comparison, GpuComparison};

use crate::{check::message, format::copies_in, message::Describe};

pub fn explanation(comparison: &Comparison) -> Vec<String> {
    let (files, mut sentences) = (&comparison.files, Vec::new());
    for (file, parts) in files.iter().zip(&comparison.unchecked) {
        let partial = parts.iter().map(Describe::describe);
        sentences
            .extend(partial.map(|part| format!("Only part of {file} can be compared. {part}")));
    }
    let [first, second] = comparison.gpu_counts;
    if first != second {
        sentences.push(format!("{} has {first} GPUs, and {} has {second}.", files[0], files[1]));
    }
    sentences.extend(comparison.gpus.iter().map(|gpu| of_gpu(files, gpu)));
    if sentences.is_empty() {
        let agreement = match (comparison.changes.len(), comparison.unchanged_cases) {
            (0, 0) => "The links and their verdicts agree. There are no measurements in common.",
            (0, _) => "The links and their throughput agree.",
            _ => {
                "The links agree, so the differences below come from the host, the GPU itself or the software."
            }
        };
        sentences.push(agreement.to_owned());
    }
    sentences
}

fn of_gpu(files: &[String; 2], gpu: &GpuComparison) -> String {
    let ([first_file, second_file], mut parts) = (files, Vec::new());
    if let Some((direction, [first, second])) = gpu.pinned_rates {
        let (copies, ratio) = (copies_in(direction), second.0 / first.0);
        parts.push(format!("Pinned {copies} reach {second} in {second_file}, {ratio:.2}× the {first} in {first_file}."));
    }
    match gpu.links {
        Some([first, second]) if first != second => {
            let ratio = second.rate().0 / first.rate().0;
            parts.push(format!("The link is {second} in {second_file}, and {first} in {first_file}: {ratio:.2}× the PCIe bandwidth."));
        }
        Some([link, _]) if !parts.is_empty() => parts.push(format!("Both links are {link}.")),
        _ => {}
    }
    for (file, problem) in files.iter().zip(&gpu.own_problems) {
        parts.extend(
            problem.iter().map(|found| format!("Only in {file}: {}", message(found).headline)),
        );
    }
    format!("GPU {}: {}", gpu.index, parts.join(" "))
}
