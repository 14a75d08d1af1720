//! The line of Python that a thread is on.
//!
//! Frameworks release the GIL around copies, and taking it inside CUDA could deadlock. So this reads
//! CPython's structures itself: a thread's own frames do not change while it is here.

use std::{
    env,
    ffi::{CStr, c_char, c_int},
    process,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::line_table;
use crate::{peek::Peek, symbols::symbol, thread_id};

const MOST_FRAMES: usize = 256;
const LONGEST_TEXT: usize = 4096;
const LONGEST_TABLE: usize = 1 << 20;

/// Offsets in CPython's structures, which are fixed within a minor version.
struct Layout {
    /// From a thread's state, through pointers, to its newest frame.
    to_frame: &'static [usize],
    /// In a frame.
    code: usize,
    previous: usize,
    instruction: usize,
    /// In a code object. The function's name follows the file's.
    file: usize,
    first_line: usize,
    line_table: usize,
    /// Where a string's characters start, if they are ASCII and if not.
    characters: [usize; 2],
}

impl Layout {
    fn of(minor: u32) -> Option<Self> {
        let (to_frame, [code, previous, instruction], [file, first_line, line_table], characters) =
            match minor {
                10 => (&[24][..], [32, 24, 96], [104, 40, 120], [48, 72]),
                11 => (&[56, 8][..], [32, 48, 56], [112, 72, 136], [48, 72]),
                12 => (&[56, 0][..], [0, 8, 56], [112, 68, 136], [40, 56]),
                13..=15 => (&[72][..], [0, 8, 56], [112, 68, 136], [40, 56]),
                _ => return None,
            };
        Some(Self {
            to_frame,
            code,
            previous,
            instruction,
            file,
            first_line,
            line_table,
            characters,
        })
    }
}

pub struct Python {
    minor: u32,
    layout: Layout,
    /// How much longer an object's header is: 16 bytes in a free-threaded build.
    padding: usize,
    code_type: usize,
    /// Where a code object's instructions start.
    instructions: usize,
    is_initialized: extern "C" fn() -> c_int,
    own_state: extern "C" fn() -> usize,
    /// The state of the last thread that used CUDA from the user's own code.
    last_state: AtomicUsize,
    pid: u32,
    /// Ends in a slash.
    working_folder: String,
}

struct Frame {
    code: usize,
    /// The index of its instruction in 3.10, and later its address.
    instruction: usize,
    file: String,
}

impl Python {
    /// `None` if the process runs no Python, and its version if that is not a known one.
    pub fn find(at_exit: extern "C" fn()) -> Option<Result<Self, String>> {
        // SAFETY: these are the symbols' types in every Python 3, and none of them needs the GIL.
        unsafe {
            let is_initialized: extern "C" fn() -> c_int = symbol(c"Py_IsInitialized")?;
            (is_initialized() != 0).then_some(())?;
            symbol::<extern "C" fn(extern "C" fn()) -> c_int>(c"Py_AtExit")?(at_exit);
            let version = symbol::<extern "C" fn() -> *const c_char>(c"Py_GetVersion")?();
            let version = CStr::from_ptr(version).to_string_lossy();
            let version = version.split(' ').next()?;
            let [code_type, type_type]: [usize; 2] =
                [symbol(c"PyCode_Type")?, symbol(c"PyType_Type")?];
            let own_state: extern "C" fn() -> usize = symbol(c"PyGILState_GetThisThreadState")?;
            let known = || {
                // A preview, such as 3.15.0a1, may lie otherwise.
                let (minor, patch) = version.strip_prefix("3.")?.split_once('.')?;
                let (minor, _) =
                    (minor.parse().ok()?, patch.trim_end_matches('+').parse::<u32>().ok()?);
                let word = |offset| Peek::direct().word(code_type + offset);
                let padding =
                    [0, 16].into_iter().find(|padding| word(padding + 8) == Some(type_type))?;
                (padding == 0 || (13..=14).contains(&minor)).then_some(())?;
                Some(Self {
                    minor,
                    layout: Layout::of(minor)?,
                    padding,
                    code_type,
                    instructions: word(padding + 32)?,
                    is_initialized,
                    own_state,
                    last_state: AtomicUsize::new(own_state()),
                    pid: process::id(),
                    working_folder: format!(
                        "{}/",
                        env::current_dir().unwrap_or_default().display()
                    ),
                })
            };
            Some(known().ok_or_else(|| version.to_owned()))
        }
    }

    /// The user's own line, or else the innermost.
    pub fn line(&self) -> Option<String> {
        ((self.is_initialized)() != 0).then_some(())?;
        // SAFETY: this thread's frames hold their code objects, and those their names and tables.
        let (state, direct) = ((self.own_state)(), unsafe { Peek::direct() });
        // As Python ends, its main thread unmaps the frames of the others.
        let frames = if thread_id::current() == self.pid { direct } else { Peek::CHECKED };
        if let Some((frame, is_users)) = self.frame_of(state, frames, direct) {
            if is_users {
                self.last_state.store(state, Relaxed);
            }
            return self.describe(&frame, direct);
        }
        // Autograd and XLA work on threads of their own, usually while Python waits for them.
        let (frame, _) =
            self.frame_of(self.last_state.load(Relaxed), Peek::CHECKED, Peek::CHECKED)?;
        Some(format!("{}, by a helper thread", self.describe(&frame, Peek::CHECKED)?))
    }

    /// The innermost frame of the user's own code, or else of any, and which of the two it is.
    fn frame_of(&self, state: usize, frames: Peek, objects: Peek) -> Option<(Frame, bool)> {
        let layout = &self.layout;
        let follow = |address: usize, offset: &usize| {
            frames.word(Some(address).filter(|&address| address != 0)?.checked_add(*offset)?)
        };
        let (mut address, mut innermost) = (layout.to_frame.iter().try_fold(state, follow)?, None);
        for _ in 0..MOST_FRAMES {
            let Some(field) = frames.fields(address, layout.instruction + 8) else { break };
            address = field(layout.previous);
            // The low bits are a tag from 3.14. A frame that enters the interpreter has no code.
            let code = field(layout.code) & !7;
            if code == 0 || objects.word(self.within(code, 8)) != Some(self.code_type) {
                continue;
            }
            let file = self.text(objects.word(self.within(code, layout.file))?, objects)?;
            let frame = Frame { code, instruction: field(layout.instruction), file };
            if !is_library(&frame.file) {
                return Some((frame, true));
            }
            innermost.get_or_insert(frame);
        }
        innermost.map(|frame| (frame, false))
    }

    fn within(&self, object: usize, offset: usize) -> usize {
        object.wrapping_add(self.padding + offset)
    }

    fn describe(&self, frame: &Frame, peek: Peek) -> Option<String> {
        let layout = &self.layout;
        let field = peek.fields(self.within(frame.code, 0), layout.line_table + 8)?;
        let table = field(layout.line_table);
        let table_len = peek.word(self.within(table, 16))?.min(LONGEST_TABLE);
        let table = peek.bytes(self.within(table, 32), table_len)?;
        let lines = match self.minor {
            10 => line_table::in_pairs(&table, 2 * frame.instruction as u32 as usize),
            _ => line_table::in_entries(
                &table,
                self.offset(frame, 2 * field(16) as u32 as usize, peek)?,
            ),
        };
        let line = i64::from(field(layout.first_line) as i32) + lines.unwrap_or(0);
        let file = frame.file.rsplit_once("-packages/").map(|parts| parts.1);
        let file = file.or(frame.file.strip_prefix(&self.working_folder)).unwrap_or(&frame.file);
        Some(match self.text(field(layout.file + 8), peek)?.as_str() {
            "<module>" => format!("{file}:{line}"),
            function => format!("{file}:{line} in {function}"),
        })
    }

    /// Of the frame's instruction, among `len` bytes of them.
    fn offset(&self, frame: &Frame, len: usize, peek: Peek) -> Option<usize> {
        let from =
            |start: usize| frame.instruction.checked_sub(start).filter(|&offset| offset < len);
        let shared = frame.code.wrapping_add(self.instructions);
        from(shared).or_else(|| {
            // Free-threaded 3.14 runs a copy on each further thread, from a list that may be replaced.
            (self.padding > 0 && self.minor >= 14).then_some(())?;
            let copies = peek.word(shared.wrapping_sub(8))?;
            let copy = |index: usize| Peek::CHECKED.word(copies.wrapping_add(8 + 8 * index));
            (1..Peek::CHECKED.word(copies)?.min(4096)).find_map(|index| from(copy(index)?))
        })
    }

    fn text(&self, string: usize, peek: Peek) -> Option<String> {
        let field = peek.fields(self.within(string, 0), 40)?;
        // Free-threaded 3.14 widens the flags that come first.
        let flags = field(32) >> if self.padding > 0 && self.minor >= 14 { 8 } else { 2 };
        let (width, is_compact, is_ascii) = (flags & 7, flags & 8 != 0, flags & 16 != 0);
        (is_compact && [1, 2, 4].contains(&width)).then_some(())?;
        let start = self.within(string, self.layout.characters[usize::from(!is_ascii)]);
        let bytes = peek.bytes(start, field(16).min(LONGEST_TEXT) * width)?;
        if is_ascii {
            return String::from_utf8(bytes).ok();
        }
        let point =
            |unit: &[u8]| unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
        let character = |unit| char::from_u32(point(unit)).unwrap_or(char::REPLACEMENT_CHARACTER);
        Some(bytes.chunks(width).map(character).collect())
    }
}

/// Installed packages and their commands, the standard library, and generated code.
fn is_library(file: &str) -> bool {
    let marks = ["-packages/", "/lib/python3", "/lib64/python3", "/torchinductor_"];
    marks.iter().any(|mark| file.contains(mark))
        || ["<frozen ", "<shim>", "<eval_with_key>", "<@beartype"]
            .iter()
            .any(|mark| file.starts_with(mark))
        || file.rsplit_once("/bin/").is_some_and(|(_, name)| !name.contains(['.', '/']))
}
