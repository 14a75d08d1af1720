//! Turns a process's sampled frames into stacks.

use busway_data::{
    recording::{Id, Location},
    stacks::{Frame, FrameId, FrameKind, Sample, Stacks},
};
use foldhash::{HashMap, HashSet};

use super::symbols::{file_and_offset, is_system};
use crate::trace::{
    builder::Builder,
    cpp_names::{cut, without_templates},
    pytorch,
};

/// Of the functions that are inlined at one address, the innermost beyond this many are left out.
const MAX_INLINED: usize = 16;
const IMPORT: &str = "<frozen importlib";

#[derive(Default)]
pub struct Samples {
    /// Each frame comes after its caller.
    pub frames: Vec<(Id, Option<Id>, Location)>,
    pub functions: HashMap<(Id, u64), Vec<(String, bool)>>,
    /// Each has a time, a thread and a frame.
    pub samples: Vec<(i64, u32, Option<Id>)>,
}

impl Samples {
    /// The frames' names go into the builder.
    pub fn stacks<'t>(&self, builder: &mut Builder, text: impl Fn(Id) -> &'t str) -> Stacks {
        let (mut stacks, mut named) = (Stacks::default(), HashMap::default());
        let (mut by_id, mut merged) = (HashMap::<Id, FrameId>::default(), HashMap::default());
        let mut importing = HashSet::default();
        for &(id, caller, location) in &self.frames {
            // Importing a library is not using it, so its frames are left out.
            let is_imported = caller.is_some_and(|caller| importing.contains(&caller));
            let mut caller = caller.and_then(|caller| by_id.get(&caller).copied());
            if let Location::Library(name) = location {
                importing.extend((is_imported || text(name).starts_with(IMPORT)).then_some(id));
                if is_imported {
                    by_id.extend(caller.map(|frame| (id, frame)));
                    continue;
                }
            }
            let names = named.entry(location).or_insert_with(|| {
                let names = self.names(location, &text).into_iter();
                Vec::from_iter(names.map(|(text, kind)| (builder.name(cut(&text)), kind)))
            });
            for &(name, kind) in &*names {
                // A library without symbols gives all its frames one name.
                let is_repeat = |caller: FrameId| stacks.frames[caller as usize].name == name;
                if kind != FrameKind::Library || !caller.is_some_and(is_repeat) {
                    let frame = Frame { name, kind, caller };
                    caller = Some(*merged.entry(frame).or_insert_with(|| {
                        stacks.frames.push(frame);
                        stacks.frames.len() as FrameId - 1
                    }));
                }
            }
            by_id.extend(caller.map(|frame| (id, frame)));
        }
        for &(time, thread, frame) in &self.samples {
            if builder.check_time([time; 2]) {
                let thread = builder.thread((0, thread.into())) as usize;
                stacks.samples.resize(stacks.samples.len().max(thread + 1), Vec::new());
                let frame = frame.and_then(|frame| by_id.get(&frame).copied());
                stacks.samples[thread].push(Sample { time, frame });
            }
        }
        stacks.samples.iter_mut().for_each(|samples| samples.sort_by_key(|sample| sample.time));
        stacks
    }

    fn names<'t>(
        &self,
        location: Location,
        text: impl Fn(Id) -> &'t str,
    ) -> Vec<(String, FrameKind)> {
        let kind = |is_users| if is_users { FrameKind::User } else { FrameKind::Library };
        match location {
            Location::Library(id) if is_wrapper(text(id)) => Vec::new(),
            Location::Library(id) => vec![(text(id).to_owned(), FrameKind::Library)],
            Location::User(id) => vec![(text(id).to_owned(), FrameKind::User)],
            Location::Builtin(id) => vec![(text(id).to_owned(), FrameKind::Operator)],
            Location::Address { file, offset } => match self.functions.get(&(file, offset)) {
                Some(functions) => (functions.iter().take(MAX_INLINED))
                    .map(|(name, is_users)| (without_templates(name), kind(*is_users)))
                    .collect(),
                None => vec![(file_and_offset(text(file), offset), kind(!is_system(text(file))))],
            },
        }
    }
}

fn is_wrapper(line: &str) -> bool {
    let (place, function) = line.rsplit_once(" in ").unwrap_or((line, ""));
    pytorch::is_wrapper(place.rsplit_once(':').map_or(place, |parts| parts.0), function)
}

/// Adds the sampled stacks to those of the ranges.
pub fn append(stacks: &mut Stacks, mut sampled: Stacks) {
    let offset = stacks.frames.len() as FrameId;
    let callers = sampled.frames.iter_mut().map(|frame| &mut frame.caller);
    let samples = sampled.samples.iter_mut().flatten().map(|sample| &mut sample.frame);
    callers.chain(samples).flatten().for_each(|frame| *frame += offset);
    stacks.frames.extend(sampled.frames);
    stacks.samples = sampled.samples;
}
