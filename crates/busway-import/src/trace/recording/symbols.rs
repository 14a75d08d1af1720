//! Finds the function and line of a native address, on the machine that holds the program's files.

use std::path::Path;

use blazesym::symbolize::{
    CodeInfo, Input, Symbolizer,
    source::{Elf, Source},
};
use foldhash::HashMap;

/// A source file or library with one of these in its path is not the user's.
const SYSTEM_FILES: [&str; 15] = [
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
    "/libbusway",
    "/libcuda",
    "/libcupti",
    "/libgomp",
    "/libstdc++",
];
/// The start of a function's name in CUDA's runtime, which is often linked statically, or in its templates.
const RUNTIME_FUNCTIONS: [&str; 7] =
    ["libcudart", "__cuda", "cudart::", "cuda::", "thrust::", "cub::", "std::"];

/// Formats the location of code that has no symbols.
pub(super) fn file_and_offset(file: &str, offset: u64) -> String {
    format!("{}+{offset:#x}", file_name(file))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub(super) fn is_system(path: &str) -> bool {
    SYSTEM_FILES.iter().any(|mark| path.contains(mark))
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

pub(super) struct SiteResolver<'a> {
    symbolizer: Symbolizer,
    working_folder: &'a Path,
    known: HashMap<(String, u64), Vec<Frame>>,
}

impl<'a> SiteResolver<'a> {
    pub(super) fn new(working_folder: &'a Path) -> Self {
        Self { symbolizer: Symbolizer::new(), working_folder, known: HashMap::default() }
    }

    /// Names the frames at a sampled address, outermost first, and says which are the user's. The
    /// offset is left out where a function is known, so that its samples add up.
    pub(super) fn functions(&self, file: &str, offset: u64) -> Vec<(String, bool)> {
        let named = |Frame { detail, text, function }| match detail {
            Detail::Line | Detail::Address => (text, true),
            _ if function.is_empty() => (file_name(file).to_owned(), false),
            _ => (format!("{} in {function}", file_name(file)), detail == Detail::Function),
        };
        self.frames(file, offset).into_iter().rev().map(named).collect()
    }

    /// Returns the innermost of the most precise frames.
    pub(super) fn site<'f>(
        &mut self,
        returns: impl Iterator<Item = (&'f str, u64)>,
    ) -> Option<String> {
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
        let place = file_and_offset(file, offset);
        // A return address is past its call, and may be on the next line.
        let call = Input::FileOffset(offset.saturating_sub(1));
        let source = Source::Elf(Elf { debug_syms: !is_system(file), ..Elf::new(file) });
        let found = self.symbolizer.symbolize_single(&source, call);
        let Some(symbol) = found.ok().and_then(|found| found.into_sym()) else {
            let detail = if is_system(file) { Detail::System } else { Detail::Address };
            return vec![Frame { detail, text: place, function: String::new() }];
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
                None if is_inlined || code.is_some() || is_system(file) || is_runtime(function) => {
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
