//! A pipeline whose compute is a copy within the GPU.

use std::{
    iter,
    num::NonZeroUsize,
    panic::{self, AssertUnwindSafe},
    sync::{
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
};

use busway::{
    Error, Pipeline, Step,
    cuda::{Stream, call},
};
use proptest::prelude::*;
use test_support::{MIB, noise, on_gpu};

use crate::{check, lock_driver};

fn copy(step: Step<'_>) -> busway::Result<()> {
    // SAFETY: the step's ranges hold this many bytes.
    Ok(unsafe {
        call!(cuMemcpyAsync(step.output, step.input, step.output_len, step.stream.as_raw()))
    }?)
}

#[test]
fn batches_of_any_size_come_back_in_order_at_any_depth() {
    let (_lock, context) = lock_driver();
    let (stream, bytes) = (Stream::new(&context).unwrap(), noise(1, 7 * MIB));
    let sizes = prop::collection::vec(prop_oneof![0..3usize, 0..100_000usize, 0..6 * MIB], 0..14);
    check(24, (sizes, 1..6usize), |(sizes, depth)| {
        let mut pipeline =
            Pipeline::new(&context).unwrap().with_depth(NonZeroUsize::new(depth).unwrap());
        let inputs = sizes.iter().enumerate().map(|(index, &size)| &bytes[index..][..size]);
        let (batches, mut outputs) =
            (inputs.clone().map(|input| (input, vec![0u8; input.len()])), Vec::new());
        let keep = |output| {
            outputs.push(output);
            Ok::<_, Error>(())
        };
        pipeline.run_into(batches, stream.handle(), copy, keep).unwrap();
        assert!(outputs.iter().eq(inputs));
    });
}

#[test]
fn the_stages_overlap_in_bounded_memory() {
    let (_lock, context) = lock_driver();
    let (stream, taken) = (Stream::new(&context).unwrap(), AtomicUsize::new(0));
    let (take, takes) = mpsc::channel();
    let batches = iter::repeat_with(|| {
        take.send(taken.fetch_add(1, SeqCst)).unwrap();
        (vec![1u8; MIB], vec![0u8; MIB])
    });
    let result = Pipeline::new(&context).unwrap().run(batches, stream.handle(), |step| {
        // This returns only once later batches have been taken.
        takes.iter().find(|&index| index == step.index + 3).unwrap();
        assert_eq!(taken.load(SeqCst), step.index + 4);
        assert!(on_gpu() || test_support::device_bytes() <= 8 * MIB);
        if step.index < 50 { copy(step) } else { Err(Error::Capturing) }
    });
    assert!(matches!(result, Err(Error::Capturing)));
    assert!(on_gpu() || test_support::device_bytes() + test_support::pinned_bytes() == 0);
}

#[test]
fn a_panic_or_a_failure_in_any_stage_ends_the_run_and_not_the_pipeline() {
    let (_lock, context) = lock_driver();
    let (stream, input) = (Stream::new(&context).unwrap(), noise(2, 20 * MIB));
    let mut pipeline = Pipeline::new(&context).unwrap();
    let mut run = |failing_stage: usize| {
        let mut output = vec![0u8; input.len()];
        let pass = move |stage| assert_ne!(stage, failing_stage);
        let chunks =
            input.chunks(2 * MIB).zip(output.chunks_mut(2 * MIB)).inspect(move |_| pass(1));
        let compute = |step: Step<'_>| copy(step).inspect(|()| pass(2));
        let finish = move |_| {
            pass(3);
            if failing_stage == 4 { Err(Error::Capturing) } else { Ok(()) }
        };
        let run = || pipeline.run_into(chunks, stream.handle(), compute, finish);
        panic::catch_unwind(AssertUnwindSafe(run))
            .ok()
            .map(|result| result.map(|()| output == input))
    };
    if !on_gpu() {
        for calls in [c"cuMemAlloc", c"cuEventSynchronize", c"cuMemcpyHtoD", c"cuMemcpyDtoH"] {
            test_support::fail_calls(calls, 8, u64::MAX);
            let result = run(0);
            test_support::stop_failing();
            assert!(matches!(result, Some(Err(Error::Cuda(_)))), "{calls:?}");
        }
    }
    assert!((1..=3).all(|stage| run(stage).is_none()));
    assert!(matches!(run(4), Some(Err(Error::Capturing))));
    assert!(matches!(run(0), Some(Ok(true))));
}
