//! GPU time lost to the host's own work, and to other processes.

use std::collections::BTreeMap;

use busway_data::{
    Nanos,
    stacks::FrameKind,
    trace::{Direction, Framework, Source},
};

use super::{
    context::{Context, ranked},
    finding::{Finding, FindingKind, Occurrences},
};
use crate::report::{
    copy_calls::MAX_DISPATCH_GAP,
    idle::{self, Cause, Gap, HostTask, Loading},
    program::Library,
};

/// The savings are those of the advice: this many workers or twice as many as now, and saving or
/// logging this many times more rarely.
const ADVISED_WORKERS: i64 = 8;
const ADVISED_INTERVAL_FACTOR: i64 = 10;
/// A worker's tensor comes through shared memory. These are the nanoseconds to map one, and to unmap
/// each of its bytes.
const RECEIVING_A_TENSOR: f64 = 600_000.0;
const RECEIVING_A_BYTE: f64 = 0.17;

pub fn find(context: &Context<'_>) -> Vec<Finding> {
    let mut times = BTreeMap::<_, i64>::new();
    context.gaps.iter().for_each(|gap| *times.entry(gap.cause).or_default() += gap.duration());
    // All data loading is one finding, under its largest part.
    let is_loading = |cause: Cause| matches!(cause, Cause::DataLoading(_));
    let loading = times.iter().filter(|time| is_loading(*time.0)).max_by_key(|time| time.1);
    let causes = times.keys().filter(|&&cause| !is_loading(cause)).chain(loading.map(|it| it.0));
    let finding = |&cause: &Cause| {
        let is_part =
            |gap: &&Gap| gap.cause == cause || (is_loading(cause) && is_loading(gap.cause));
        finding(context, cause, context.gaps.iter().filter(is_part))
    };
    causes.map(finding).collect()
}

fn finding<'a>(
    context: &Context<'_>,
    cause: Cause,
    gaps: impl Iterator<Item = &'a Gap> + Clone,
) -> Finding {
    let idle_ns: i64 = gaps.clone().map(Gap::duration).sum();
    let share = context.split.share_of(idle_ns);
    let outside_model =
        if cause == Cause::Launches { outside_model(context, gaps.clone()) } else { 0 };
    let is_outside_model = outside_model > idle_ns / 2;
    let kind = match cause {
        Cause::DataLoading(mostly) => FindingKind::DataLoading { share, mostly },
        Cause::HostWork(task) => FindingKind::HostWork { share, task },
        Cause::Launches => FindingKind::LaunchBound {
            share,
            mean_kernel: mean_kernel(context, gaps.clone()),
            is_outside_model,
        },
        Cause::Queued => FindingKind::GpuShared { share },
        Cause::Unknown => FindingKind::HostBound { share },
    };
    let mut sites = ranked(idle::sites(context.trace, gaps.clone()));
    // Without a stack, the nearest clue is the line that ended a long gap. A recording has that
    // line, which says more than a range.
    if cause == Cause::Unknown && (sites.is_empty() || context.trace.source == Source::Recording) {
        let long = gaps.clone().filter(|gap| gap.duration() > MAX_DISPATCH_GAP);
        sites.splice(..0, context.costliest(long.map(|gap| (gap.next_site, gap.duration()))));
    }
    let (span, gain_from) = (context.split.span(), |saving| context.simulator.gain_from(saving));
    let saving_ns = match cause {
        Cause::DataLoading(Loading::NoWorkers | Loading::Reading) => {
            (idle_ns - receiving(context, idle_ns)).min(span - idle_ns / ADVISED_WORKERS)
        }
        Cause::DataLoading(Loading::SlowWorkers) => idle_ns.min(span / 2),
        Cause::Launches => {
            // A graph of the model leaves the launches around it.
            let removed = if is_outside_model { idle_ns } else { idle_ns - outside_model };
            gain_from(removed - profilers_part(context, removed))
        }
        Cause::HostWork(task) => {
            let copies = if task == HostTask::Saving { copying(context, gaps.clone()) } else { 0 };
            let time = idle_ns + copies;
            let is_made_rarer = matches!(
                (task, context.program.library),
                (HostTask::Saving | HostTask::Logging, Some(Library::Trainer))
                    | (HostTask::Logging, Some(Library::Lightning))
            );
            gain_from(if is_made_rarer { time - time / ADVISED_INTERVAL_FACTOR } else { time })
        }
        _ => gain_from(idle_ns),
    };
    let occurrences = Occurrences { sites, spans: gaps.map(|gap| gap.span).collect() };
    Finding { kind, saving_ns, occurrences }
}

/// The idle time that receiving the batches from workers would add. Each upload stands for a tensor.
fn receiving(context: &Context<'_>, loading_ns: i64) -> i64 {
    let copies = context.simulator.activities.iter().filter_map(|activity| activity.transfer());
    let uploads = copies.filter(|copy| copy.direction == Direction::HostToDevice);
    let cost =
        |bytes: Option<u64>| RECEIVING_A_TENSOR + RECEIVING_A_BYTE * bytes.unwrap_or(0) as f64;
    let time: f64 = uploads.map(|copy| cost(copy.bytes)).sum();
    // While the GPU is the limit, the host's time is hidden behind its work.
    let rest = (context.split.span() - loading_ns).max(1) as f64;
    let exposed = time * (1.0 - context.split.compute_ns as f64 / rest);
    // A program may upload much that is no batch.
    (exposed as i64).clamp(0, loading_ns / 4)
}

/// The idle time in PyTorch's Python code outside any forward or backward pass.
fn outside_model<'a>(context: &Context<'_>, gaps: impl Iterator<Item = &'a Gap>) -> i64 {
    let frames = &context.trace.stacks.frames;
    let has_python = frames.iter().any(|frame| frame.kind == FrameKind::User);
    if !has_python || context.program.framework != Some(Framework::PyTorch) {
        return 0;
    }
    let in_model = idle::frames_in_model(context.trace);
    let is_outside = |gap: &&Gap| gap.frame.is_some_and(|frame| !in_model[frame as usize]);
    gaps.filter(is_outside).map(Gap::duration).sum()
}

/// The time between one of the gaps and the next, where the GPU only copied.
fn copying<'a>(context: &Context<'_>, gaps: impl Iterator<Item = &'a Gap> + Clone) -> i64 {
    let activities = context.simulator.activities;
    let between = |(earlier, later): (&Gap, &Gap)| {
        let [from, to] = [earlier.span[1], later.span[0]];
        let after = &activities[activities.partition_point(|activity| activity.start < from)..];
        let mut work = after.iter().take_while(|activity| activity.start < to).peekable();
        (work.peek().is_some() && work.all(|work| work.transfer().is_some())).then_some(to - from)
    };
    gaps.clone().zip(gaps.skip(1)).filter_map(between).sum()
}

/// The mean duration of the kernels that the gaps follow.
fn mean_kernel<'a>(context: &Context<'_>, gaps: impl Iterator<Item = &'a Gap> + Clone) -> Nanos {
    let activities = context.simulator.activities;
    let before =
        |gap: &Gap| activities[..activities.partition_point(|it| it.start < gap.span[0])].last();
    let kernels = gaps.filter_map(before).filter(|activity| activity.is_kernel());
    let time = kernels.clone().map(|kernel| kernel.duration()).fold(0, i64::saturating_add);
    Nanos::clamped(time / kernels.count().max(1) as i64)
}

/// The profiler's overhead is spread over the host's time in launches and in copies.
fn profilers_part(context: &Context<'_>, launching_ns: i64) -> i64 {
    let span = context.split.span() + context.simulator.warm_up;
    let overhead = (span - context.what_if.unchanged.span_ns).max(0) as f64;
    (overhead * launching_ns as f64 / (launching_ns + context.split.transfer_ns).max(1) as f64)
        as i64
}
