//! Finds the user's own line in each native stack, on the machine that holds the program's files.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
    path::Path,
};

use blazesym::symbolize::{
    CodeInfo, Input, Symbolizer,
    source::{Elf, Source},
};
use busway_data::recording::{self, Chunk, Id, ReadError, Record};
use foldhash::HashMap;

/// A source file or library with one of these in its path is not the user's.
const SYSTEM_FILES: [&str; 10] = [
    "/usr/include/",
    "/usr/lib",
    "/lib/x86_64-linux-gnu/",
    "/targets/x86_64-linux/",
    "/usr/local/cuda",
    "-packages/nvidia/",
    "/opt/nvidia/",
    "/.cargo/registry/",
    "/rustc/",
    "/sysdeps/",
];
/// The start of a function's name in CUDA's runtime, which is often linked statically, or in its templates.
const RUNTIME_FUNCTIONS: [&str; 7] =
    ["libcudart", "__cuda", "cudart::", "cuda::", "thrust::", "cub::", "std::"];

/// What a recording still needs once its program has ended.
#[derive(Default)]
pub struct RecordingScan {
    /// Chunks to append, which name its native stacks.
    pub names: Vec<u8>,
    /// The PCI addresses of the GPUs that it used.
    pub gpus: BTreeSet<String>,
    /// How many processes started CUDA.
    pub processes: usize,
    /// How many of them wrote all that they had.
    pub finished: usize,
    /// Whether any process recorded work, or lost some.
    pub has_work: bool,
    /// Whether any of that work ran on a GPU, and was not only a call.
    pub has_gpu_work: bool,
    /// Whether any process said why it could not record.
    pub has_failures: bool,
}

pub fn scan(recording: impl Read, working_folder: &Path) -> Result<RecordingScan, ReadError> {
    let mut scan = RecordingScan::default();
    let (mut files, mut chunks) = (HashMap::default(), BTreeMap::<u64, Chunk>::new());
    let mut resolver =
        SiteResolver { symbolizer: Symbolizer::new(), working_folder, known: HashMap::default() };
    recording::read(recording, |process, _, record| match record {
        Record::Process { .. } => scan.processes += 1,
        Record::End => scan.finished += 1,
        Record::Gpu { address, .. } => drop(scan.gpus.insert(address)),
        Record::Warning(_) => scan.has_failures = true,
        Record::Dropped(count) => scan.has_work |= count != [0; 8],
        Record::Kernel { .. }
        | Record::Memset { .. }
        | Record::Copy { .. }
        | Record::Migration { .. }
        | Record::Counted(_) => (scan.has_work, scan.has_gpu_work) = (true, true),
        Record::Call(_) => scan.has_work = true,
        Record::Name { id, text } if text.starts_with('/') => {
            drop(files.insert((process, id), text))
        }
        Record::Stack { id, frames } => {
            let file =
                |&(file, offset): &(Id, u64)| Some((files.get(&(process, file))?.as_str(), offset));
            let chunk = chunks.entry(process).or_default();
            if let Some(text) = resolver.site(frames.iter().filter_map(file)) {
                chunk.define(&Record::Name { id, text });
            }
            if chunk.is_full() {
                scan.names.extend(std::mem::take(chunk).framed(process));
            }
        }
        _ => {}
    })?;
    scan.names.extend(chunks.iter().flat_map(|(&process, chunk)| chunk.framed(process)));
    Ok(scan)
}

/// Formats the location of code that has no symbols.
pub(super) fn file_and_offset(file: &str, offset: u64) -> String {
    format!("{}+{offset:#x}", file.rsplit('/').next().unwrap_or(file))
}

/// How precisely a frame locates the user's code, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Detail {
    System,
    Address,
    Function,
    Line,
}

/// A function on the stack, or one that was inlined there.
#[derive(Clone)]
struct Frame {
    detail: Detail,
    text: String,
    function: String,
}

struct SiteResolver<'a> {
    symbolizer: Symbolizer,
    working_folder: &'a Path,
    known: HashMap<(String, u64), Vec<Frame>>,
}

impl SiteResolver<'_> {
    /// Returns the innermost of the most precise frames.
    fn site<'f>(&mut self, returns: impl Iterator<Item = (&'f str, u64)>) -> Option<String> {
        let (mut best, mut stubs) = (None::<Frame>, String::new());
        let frames = returns.flat_map(|(file, offset)| {
            let key = (file.to_owned(), offset);
            let frames = self.known.get(&key).cloned().unwrap_or_else(|| self.frames(file, offset));
            self.known.insert(key, frames.clone());
            frames
        });
        for mut frame in frames {
            // nvcc launches a kernel through stubs, which hold its mangled name, from a function of that name.
            let name = bare_name(&frame.function).rsplit("::").next().unwrap_or_default();
            if frame.function.contains("__device_stub_") {
                stubs += &frame.function;
                frame.detail = Detail::System;
            } else if stubs.contains(&format!("{}{name}", name.len())) && !name.is_empty() {
                stubs.clear();
                frame.detail = Detail::System;
            }
            best = best.filter(|best| best.detail >= frame.detail).or(Some(frame));
            if best.as_ref().is_some_and(|best| best.detail == Detail::Line) {
                break;
            }
        }
        best.map(|best| best.text)
    }

    /// Returns the frames of one return address, innermost first.
    fn frames(&self, file: &str, offset: u64) -> Vec<Frame> {
        let is_system = |path: &str| SYSTEM_FILES.iter().any(|mark| path.contains(mark));
        let place = file_and_offset(file, offset);
        let nameless =
            |detail| vec![Frame { detail, text: place.clone(), function: String::new() }];
        if is_system(file) {
            return nameless(Detail::System);
        }
        // A return address is past its call, and may be on the next line.
        let call = Input::FileOffset(offset.saturating_sub(1));
        let found = self.symbolizer.symbolize_single(&Source::Elf(Elf::new(file)), call);
        let Some(symbol) = found.ok().and_then(|found| found.into_sym()) else {
            return nameless(Detail::Address);
        };
        let line = |function: &str, code: Option<&CodeInfo<'_>>| {
            let (path, line) = (code?.to_path(), code?.line?);
            let short = path.strip_prefix(self.working_folder).unwrap_or(&path).display();
            (!is_system(&path.to_string_lossy()) && !is_runtime(function))
                .then(|| format!("{short}:{line} in {function}"))
        };
        let frame = |function: &str, code: Option<&CodeInfo<'_>>, is_inlined: bool| {
            let (detail, text) = match line(function, code) {
                Some(line) => (Detail::Line, line),
                None if is_inlined || code.is_some() || is_runtime(function) => {
                    (Detail::System, place.clone())
                }
                None => (Detail::Function, format!("{place} in {function}")),
            };
            Frame { detail, text, function: function.to_owned() }
        };
        let inlined = symbol
            .inlined
            .iter()
            .rev()
            .map(|inner| frame(&inner.name, inner.code_info.as_ref(), true));
        inlined.chain([frame(&symbol.name, symbol.code_info.as_deref(), false)]).collect()
    }
}

/// Returns a function's name without its parameter and return types.
fn bare_name(function: &str) -> &str {
    function.split(['(', '<']).next().unwrap_or_default().rsplit(' ').next().unwrap_or_default()
}

fn is_runtime(function: &str) -> bool {
    let name = bare_name(function);
    RUNTIME_FUNCTIONS.iter().any(|start| name.starts_with(start))
        || name.strip_prefix("cuda").is_some_and(|rest| rest.starts_with(char::is_uppercase))
        || name == "_start"
}
