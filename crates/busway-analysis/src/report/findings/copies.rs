//! Copies that are made in a slow way.

use super::{Evidence, Finding, time};
use crate::{
    Fix,
    report::what_if::{is_pageable, is_small},
};

pub fn find(evidence: &Evidence<'_>) -> Vec<Finding> {
    let (what_if, trials) = (evidence.what_if, evidence.trials);
    let saved_by = |span| what_if.unchanged.span_ns - span;

    let pageable = evidence.group(|_, activity| is_pageable(activity));
    let run = Fix {
        purpose: format!("Without a code change, saves {}", time(saved_by(what_if.run.span_ns))),
        command: "busway run -- COMMAND".to_owned(),
    };
    let pin = evidence.in_code([
        "DataLoader(..., pin_memory=True), or tensor.pin_memory() once and reuse it",
        "jax.device_put(x, sharding.with_memory_kind(\"pinned_host\")) once, and reuse it",
        "buffer = cupyx.empty_pinned(shape, dtype) once, then array.set(buffer) or array.get(out=buffer)", "cudaMallocHost in place of malloc, once",
    ]);
    let pageable = Finding::new(
        "pageable",
        saved_by(what_if.pin.span_ns),
        format!(
            "Pageable copies: {} at {}, on a link that does {}.",
            pageable.bytes(),
            pageable.rate(),
            evidence.ceiling.rate
        ),
        "The driver stages ordinary memory on one thread.",
        (saved_by(what_if.run.span_ns) > 0).then_some(run).into_iter().chain([pin]).collect(),
    )
    .at(pageable.sites);

    let joinable = trials.joinable();
    let small = evidence.group(|index, _| joinable[index]);
    let average = busway_data::Bytes(small.copies.bytes / small.copies.count.max(1));
    let small = Finding::new(
        "small-copies",
        saved_by(what_if.batch.span_ns),
        format!("Small copies: {} in a row, of {average} on average.", small.count()),
        "Each costs a call, whatever its size. Join them on the host and send one.",
        vec![evidence.in_code([
            "torch.stack(pieces).cuda()",
            "jax.device_put(numpy.stack(pieces))",
            "cupy.asarray(numpy.stack(pieces))",
            "one cudaMemcpyAsync of a packed buffer, or cudaMemcpyBatchAsync",
        ])],
    )
    .at(small.sites);

    let readbacks = evidence.group(|index, _| trials.is_readback(index));
    let readbacks = Finding::new(
        "sync-readback",
        saved_by(what_if.defer.span_ns),
        format!("Readbacks: the host stopped {} times for {} in all.", readbacks.count(), readbacks.bytes()),
        "Each empties the GPU's queue. Unless a value decides what runs next, keep it on the GPU and read them all at the end.",
        vec![evidence.in_code(["total += loss.detach(), with one .item() after the loop", "jax.device_get(values) after the loop", "total += value, with one float(total) after the loop", "accumulate on the device, and copy once"])],
    )
    .at(readbacks.sites);

    let large = evidence.group(|_, activity| activity.transfer().is_some() && !is_small(activity));
    let (rival, advice) = if evidence.overlap.copies_dwarf_kernels {
        (
            "the host's own work",
            "From pinned memory, a copy can cross while the host prepares the next, if that is in another buffer.",
        )
    } else {
        (
            "the kernels",
            "From pinned memory, the next batch can arrive while this one computes, unless it depends on this one's result.",
        )
    };
    let serial = Finding::new(
        "no-overlap",
        if evidence.overlap.is_worthless { 0 } else { what_if.pin.span_ns - what_if.overlap.span_ns },
        format!("No overlap: {} of copies take turns with {rival}.", large.bytes()),
        advice,
        vec![evidence.in_code([
            "for batch in busway.prefetch(loader), or next_batch.cuda(non_blocking=True) on a second stream",
            "jax.device_put(next_batch) before this step is called",
            "next_batch.set(pinned, stream=copier), on a second cupy.cuda.Stream", "cudaMemcpyAsync into a second buffer, on a second stream",
        ])],
    )
    .at(large.sites);
    vec![pageable, small, readbacks, serial]
}
