//! Makes a `Trace` of one process's records.

use std::collections::BTreeMap;

use busway_data::{
    Count, Intervals,
    recording::{Call, Counted, GpuWork, Hashed, Id, RangeKey, Record},
    stacks::FrameKind,
    trace::{CallKind, Copy, HostMemory, Name, Source, Trace, Work},
};
use foldhash::HashMap;

use super::{
    contents, counters,
    file_sources::FileSources,
    launches, overhead,
    samples::{self, Samples},
};
use crate::trace::{
    builder::{Builder, span},
    cpp_names::{demangled, without_templates},
    cupti,
};

/// The stream id for page migrations, which belong to no stream.
const MIGRATING: u64 = u64::MAX;
/// This many copy calls without a GPU activity cannot all be failed or empty copies.
const SUSPICIOUS_COPIES: usize = 16;

#[derive(Default)]
pub struct Process {
    builder: Builder,
    texts: HashMap<Id, String>,
    kernels: HashMap<Id, Name>,
    /// Calls are kept until the end of the file, where native stacks get their source lines.
    calls: Vec<(i64, Call)>,
    /// Each migration's index among the activities, and its address.
    migrations: Vec<(usize, u64)>,
    counted: Vec<(i64, Counted)>,
    hashed: Vec<(i64, Hashed)>,
    file_sources: FileSources,
    samples: Samples,
    open_ranges: HashMap<RangeKey, Vec<(i64, u32, Id)>>,
    last_time: i64,
    dropped: u64,
    has_ended: bool,
}

fn text(texts: &HashMap<Id, String>, id: Id) -> &str {
    texts.get(&id).map_or("unknown", String::as_str)
}

impl Process {
    pub fn add(&mut self, time: i64, record: Record) {
        let trace = &mut self.builder.trace;
        self.last_time = self.last_time.max(time);
        match record {
            Record::Process { pid, rank, framework } => {
                (trace.pid, trace.rank, trace.framework) = (Some(pid), rank, framework);
            }
            Record::Resumed => trace.starts_late = true,
            Record::Paused => trace.ends_at = Some(time),
            Record::End => self.has_ended = true,
            Record::Dropped(count) => self.dropped = u64::from_le_bytes(count),
            Record::Warning(warning) => trace.warnings.push(warning),
            Record::Name { id, text } => drop(self.texts.insert(id, text)),
            Record::Stack { id, frames } => {
                let place = frames.first().map(|&(file, offset)| {
                    super::symbols::file_and_offset(text(&self.texts, file), offset)
                });
                self.texts.extend(place.map(|place| (id, place)));
            }
            Record::Gpu { device, name, .. } => drop(trace.gpu_names.insert(device, name)),
            Record::Machine(_) | Record::Window(_) => {}
            Record::Frame { id, caller, location } => {
                self.samples.frames.push((id, caller, location))
            }
            Record::Sample { thread, frame } => self.samples.samples.push((time, thread, frame)),
            Record::Functions { file, offset, functions } => {
                drop(self.samples.functions.insert((file, offset), functions))
            }
            Record::Kernel { work, name } => self.kernel(time, work, name),
            Record::Memset { work } => self.activity(time, work, "Memset", Work::Memset),
            Record::Copy { work, kind, from, to, bytes } => {
                let copy = cupti::copy(kind.into(), [from.into(), to.into()], Some(bytes));
                self.activity(time, work, &cupti::name_of(copy), Work::Copy(copy));
            }
            Record::Migration { duration, device, kind, address, bytes } => {
                let copy = cupti::migration(kind.into(), Some(bytes));
                let place = self.builder.activities.len();
                let (time, name) = (span(time, duration), cupti::name_of(copy));
                self.builder.activity(time, device, (MIGRATING, 0), &name, Work::Copy(copy), None);
                self.migrations
                    .extend((place < self.builder.activities.len()).then_some((place, address)));
            }
            Record::Call(call) => self.calls.push((time, call)),
            Record::Counted(counted) => self.counted.push((time, counted)),
            Record::FileSource { correlation, file, offset } => {
                self.file_sources.add(correlation, file, offset)
            }
            Record::Hashing => trace.has_contents = true,
            Record::Hashed(hashed) => self.hashed.push((time, hashed)),
            Record::RangeStart { key, thread, name } => {
                self.open_ranges.entry(key).or_default().push((time, thread, name));
            }
            Record::RangeEnd { key } => {
                let mut open = self.open_ranges.remove(&key).unwrap_or_default();
                open.pop().into_iter().for_each(|range| self.range(range, time));
                self.open_ranges.extend((!open.is_empty()).then_some((key, open)));
            }
        }
    }

    fn kernel_name(&mut self, id: Id) -> Name {
        *self
            .kernels
            .entry(id)
            .or_insert_with(|| self.builder.name(&demangled(text(&self.texts, id))))
    }

    fn kernel(&mut self, time: i64, work: GpuWork, id: Id) {
        let name = self.kernel_name(id);
        self.builder.named_activity(
            span(time, work.duration),
            work.device,
            (0, work.stream.into()),
            name,
            Work::Kernel,
            Some((0, work.correlation.into())),
        );
    }

    fn activity(&mut self, time: i64, work: GpuWork, name: &str, kind: Work) {
        self.builder.activity(
            span(time, work.duration),
            work.device,
            (0, work.stream.into()),
            name,
            kind,
            Some((0, work.correlation.into())),
        );
    }

    fn range(&mut self, (start, thread, name): (i64, u32, Id), end: i64) {
        let name = cupti::range_name(text(&self.texts, name));
        self.builder.scope([start, end], (0, thread.into()), name, FrameKind::Range);
    }

    pub fn finish(mut self) -> Trace {
        self.builder.trace.source = Source::Recording;
        let open = std::mem::take(&mut self.open_ranges).into_values().flatten();
        open.for_each(|range| self.range(range, self.last_time));
        self.name_migrations();
        self.merge_staged_copies();
        let mut known = HashMap::default();
        for (start, call) in std::mem::take(&mut self.calls) {
            let (kind, site) = *known.entry((call.function, call.site)).or_insert_with(|| {
                let site = call.site.and_then(|site| self.texts.get(&site));
                self.builder.note_graphs(text(&self.texts, call.function));
                (
                    CallKind::of(text(&self.texts, call.function)),
                    site.map(|site| self.builder.name(&without_templates(site))),
                )
            });
            if let Some(kind) = call.takeover.map_or(kind, |_| Some(CallKind::BlockingCopy)) {
                let (time, thread) = (span(start, call.duration), (0, call.thread.into()));
                self.builder.call_at(site, time, thread, kind, Some((0, call.correlation.into())));
            }
        }
        self.attach_counters();
        self.file_sources.attach(&mut self.builder);
        self.warn();
        let ends_at = self.builder.trace.ends_at.filter(|&end| self.builder.check_time([end; 2]));
        let trace = &mut self.builder.trace;
        trace.ends_at = ends_at.filter(|_| !trace.is_incomplete && trace.counted.is_none());
        launches::infer(&mut self.builder);
        let hashing = contents::attach(&mut self.builder, &self.hashed);
        let sampled = self.samples.stacks(&mut self.builder, |id| text(&self.texts, id));
        let mut trace = self.builder.finish();
        samples::append(&mut trace.stacks, sampled);
        let ours = if trace.counted.is_some() { Intervals(vec![[0, i64::MAX]]) } else { hashing };
        overhead::remove_overhead(&mut trace, ours);
        trace
    }

    fn attach_counters(&mut self) {
        let named = std::mem::take(&mut self.counted).into_iter().map(|(time, counted)| {
            let site = counted.site.and_then(|site| self.texts.get(&site));
            let site = site.map(|site| self.builder.name(&without_templates(site)));
            (time, counted, self.kernel_name(counted.name), site)
        });
        let named = named.collect();
        counters::attach(&mut self.builder, named);
    }

    /// A migration has no call, so it is named for the line that allocated its memory.
    fn name_migrations(&mut self) {
        let is_managed = |call: &Call| text(&self.texts, call.function) == "cuMemAllocManaged";
        let mut allocations: Vec<_> =
            self.calls.iter().filter(|call| is_managed(&call.1)).collect();
        allocations.sort_by_key(|call| call.0);
        let (mut allocations, mut by_address) =
            (allocations.into_iter().peekable(), BTreeMap::new());
        self.migrations.sort_by_key(|migration| self.builder.activities[migration.0].0.start);
        for &(place, address) in &self.migrations {
            let time = self.builder.activities[place].0.start;
            while let Some((_, call)) = allocations.next_if(|call| call.0 <= time) {
                if let Some(([start, len], site)) = call.memory.zip(call.site) {
                    let site = without_templates(text(&self.texts, site));
                    let name = format!("{site}, where it is allocated");
                    by_address.insert(start, (start.saturating_add(len), self.builder.name(&name)));
                }
            }
            let owner =
                by_address.range(..=address).next_back().filter(|owner| address < owner.1.0);
            self.builder.activities[place].0.site = owner.map(|owner| owner.1.1);
        }
    }

    /// `busway run` splits a copy into many calls and DMAs. This merges them into one call and one
    /// copy.
    fn merge_staged_copies(&mut self) {
        let (mut joined, mut firsts) = (Vec::<(i64, Call)>::new(), HashMap::default());
        let mut renumbered = HashMap::default();
        self.calls.retain(|&(start, call)| {
            let Some(takeover) = call.takeover else { return true };
            let place = *firsts.entry((call.thread, takeover)).or_insert(joined.len());
            joined.extend((place == joined.len()).then_some((start, call)));
            let (first_start, first) = &mut joined[place];
            first.duration =
                span(start, call.duration)[1].saturating_sub(*first_start).max(0) as u64;
            renumbered.insert(u64::from(call.correlation), place);
            false
        });
        let mut wholes = vec![None::<(_, Copy)>; joined.len()];
        self.builder.activities.retain(|&(piece, correlation)| {
            let place = correlation.and_then(|correlation| renumbered.get(&correlation.1));
            let Some((&place, copy)) = place.zip(piece.transfer()) else { return true };
            let (whole, sum) = wholes[place]
                .get_or_insert((piece, Copy { host: HostMemory::Staged, bytes: Some(0), ..copy }));
            (whole.start, whole.end) = (whole.start.min(piece.start), whole.end.max(piece.end));
            sum.bytes = sum.bytes.zip(copy.bytes).map(|(sum, more)| sum.saturating_add(more));
            false
        });
        for ((_, call), whole) in joined.iter().zip(wholes) {
            if let Some((mut whole, copy)) = whole
                && self.builder.check_time([whole.start, whole.end])
            {
                (whole.name, whole.kind) =
                    (self.builder.name(&cupti::name_of(copy)), Work::Copy(copy));
                self.builder.activities.push((whole, Some((0, call.correlation.into()))));
            }
        }
        self.calls.extend(joined);
    }

    fn warn(&mut self) {
        let Builder { trace, activities, calls, .. } = &mut self.builder;
        let process = trace.pid.map_or("A process".to_owned(), |pid| format!("Process {pid}"));
        let last_seen = activities.iter().map(|activity| activity.1).max().flatten();
        let is_copy = |kind| matches!(kind, CallKind::AsyncCopy | CallKind::BlockingCopy);
        let unseen = calls.iter().filter(|call| is_copy(call.0.kind) && call.1 > last_seen).count();
        let mut warn = |text: &str| trace.warn_incomplete(format!("{process} {text}"));
        if self.dropped > 0 {
            warn(&format!(
                "dropped {} records: the disk was full or slow, a thread was suspended, or the GPU had not finished them.",
                Count(self.dropped)
            ));
        }
        if self.has_ended && unseen >= SUSPICIOUS_COPIES.saturating_add(self.dropped as usize) {
            warn(
                "went on copying after its GPU's records stop, so another profiler took CUPTI over. Turn that one off.",
            );
        }
        if !self.has_ended {
            warn("was killed, or left by _exit, or still runs. Its last second may be missing.");
        }
    }
}
