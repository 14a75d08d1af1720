//! Finds the Python line that a thread is running.
//!
//! Frameworks release the GIL around copies, and taking it inside CUDA could deadlock. So this
//! module reads CPython's structures directly: a thread's own frames cannot change while it is in a
//! CUDA call.

use std::{
    env,
    ffi::{CStr, c_char, c_int},
    process,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::line_table;
use crate::{memory_reader::MemoryReader, symbols::symbol, thread_id};

const MAX_FRAMES: usize = 256;
const MAX_STRING_LEN: usize = 4096;
const MAX_LINE_TABLE_LEN: usize = 1 << 20;

/// Offsets in CPython's structures, which are fixed within a minor version.
struct Layout {
    /// The chain of pointer offsets from a thread state to its innermost frame.
    to_frame: &'static [usize],
    /// The next three offsets are in a frame.
    code: usize,
    previous: usize,
    instruction: usize,
    /// The next three are in a code object. The function's name is the field after `file`.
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
    /// The extra size of an object's header, which is 16 bytes in a free-threaded build.
    padding: usize,
    code_type: usize,
    /// Where a code object's instructions start.
    instructions: usize,
    is_initialized: extern "C" fn() -> c_int,
    this_thread_state: extern "C" fn() -> usize,
    /// The state of the last thread that used CUDA from the user's own code.
    last_user_state: AtomicUsize,
    pid: u32,
    /// The working directory, with a trailing slash.
    working_folder: String,
}

struct Frame {
    code: usize,
    /// The current instruction's index in Python 3.10, and its address in later versions.
    instruction: usize,
    file: String,
}

impl Python {
    /// Returns `None` if the process runs no Python, and the version as an error if it is not
    /// supported.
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
            let this_thread_state: extern "C" fn() -> usize =
                symbol(c"PyGILState_GetThisThreadState")?;
            let known = || {
                // A pre-release, such as 3.15.0a1, may have another layout, so it must fail to
                // parse.
                let (minor, patch) = version.strip_prefix("3.")?.split_once('.')?;
                let (minor, _) =
                    (minor.parse().ok()?, patch.trim_end_matches('+').parse::<u32>().ok()?);
                let word = |offset| MemoryReader::direct().word(code_type + offset);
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
                    this_thread_state,
                    last_user_state: AtomicUsize::new(this_thread_state()),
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

    /// Returns the innermost line of the user's own code, or else the innermost line of any code.
    pub fn line(&self) -> Option<String> {
        ((self.is_initialized)() != 0).then_some(())?;
        // SAFETY: this thread's frames keep their code objects alive, along with their names and
        // tables.
        let (state, direct) = ((self.this_thread_state)(), unsafe { MemoryReader::direct() });
        // While Python finalises, its main thread unmaps the frames of the other threads.
        let frames = if thread_id::current() == self.pid { direct } else { MemoryReader::CHECKED };
        if let Some((frame, is_user_code)) = self.innermost_frame(state, frames, direct) {
            if is_user_code {
                self.last_user_state.store(state, Relaxed);
            }
            return self.describe(&frame, direct);
        }
        // Autograd and XLA work on threads of their own, usually while Python waits for them.
        let (frame, _) = self.innermost_frame(
            self.last_user_state.load(Relaxed),
            MemoryReader::CHECKED,
            MemoryReader::CHECKED,
        )?;
        Some(format!("{}, by a helper thread", self.describe(&frame, MemoryReader::CHECKED)?))
    }

    /// Returns the innermost frame of the user's own code and true, or else of any code and false.
    fn innermost_frame(
        &self,
        state: usize,
        frames: MemoryReader,
        objects: MemoryReader,
    ) -> Option<(Frame, bool)> {
        let layout = &self.layout;
        let follow = |address: usize, offset: &usize| {
            frames.word(Some(address).filter(|&address| address != 0)?.checked_add(*offset)?)
        };
        let (mut address, mut innermost) = (layout.to_frame.iter().try_fold(state, follow)?, None);
        for _ in 0..MAX_FRAMES {
            let Some(field) = frames.fields(address, layout.instruction + 8) else { break };
            address = field(layout.previous);
            // The low bits are a tag from 3.14. A frame that enters the interpreter has no code.
            let code = field(layout.code) & !7;
            if code == 0 || objects.word(self.field_address(code, 8)) != Some(self.code_type) {
                continue;
            }
            let file =
                self.read_string(objects.word(self.field_address(code, layout.file))?, objects)?;
            let frame = Frame { code, instruction: field(layout.instruction), file };
            if !is_library(&frame.file) {
                return Some((frame, true));
            }
            innermost.get_or_insert(frame);
        }
        innermost.map(|frame| (frame, false))
    }

    fn field_address(&self, object: usize, offset: usize) -> usize {
        object.wrapping_add(self.padding + offset)
    }

    fn describe(&self, frame: &Frame, reader: MemoryReader) -> Option<String> {
        let layout = &self.layout;
        let field = reader.fields(self.field_address(frame.code, 0), layout.line_table + 8)?;
        let table = field(layout.line_table);
        let table_len = reader.word(self.field_address(table, 16))?.min(MAX_LINE_TABLE_LEN);
        let table = reader.bytes(self.field_address(table, 32), table_len)?;
        let lines = match self.minor {
            10 => line_table::decode_pairs(&table, 2 * frame.instruction as u32 as usize),
            _ => line_table::decode_locations(
                &table,
                self.instruction_offset(frame, 2 * field(16) as u32 as usize, reader)?,
            ),
        };
        let line = i64::from(field(layout.first_line) as i32) + lines.unwrap_or(0);
        let file = frame.file.rsplit_once("-packages/").map(|parts| parts.1);
        let file = file.or(frame.file.strip_prefix(&self.working_folder)).unwrap_or(&frame.file);
        Some(match self.read_string(field(layout.file + 8), reader)?.as_str() {
            "<module>" => format!("{file}:{line}"),
            function => format!("{file}:{line} in {function}"),
        })
    }

    /// Returns the offset of the frame's instruction in its bytecode, which is `len` bytes long.
    fn instruction_offset(&self, frame: &Frame, len: usize, reader: MemoryReader) -> Option<usize> {
        let from =
            |start: usize| frame.instruction.checked_sub(start).filter(|&offset| offset < len);
        let shared = frame.code.wrapping_add(self.instructions);
        from(shared).or_else(|| {
            // Free-threaded 3.14 gives each further thread its own copy of the bytecode. Another
            // thread may replace the list of copies, so it is read with checks.
            (self.padding > 0 && self.minor >= 14).then_some(())?;
            let copies = reader.word(shared.wrapping_sub(8))?;
            let copy =
                |index: usize| MemoryReader::CHECKED.word(copies.wrapping_add(8 + 8 * index));
            (1..MemoryReader::CHECKED.word(copies)?.min(4096)).find_map(|index| from(copy(index)?))
        })
    }

    fn read_string(&self, string: usize, reader: MemoryReader) -> Option<String> {
        let field = reader.fields(self.field_address(string, 0), 40)?;
        // Free-threaded 3.14 widens the flags that come first.
        let flags = field(32) >> if self.padding > 0 && self.minor >= 14 { 8 } else { 2 };
        let (width, is_compact, is_ascii) = (flags & 7, flags & 8 != 0, flags & 16 != 0);
        (is_compact && [1, 2, 4].contains(&width)).then_some(())?;
        let start = self.field_address(string, self.layout.characters[usize::from(!is_ascii)]);
        let bytes = reader.bytes(start, field(16).min(MAX_STRING_LEN) * width)?;
        if is_ascii {
            return String::from_utf8(bytes).ok();
        }
        let point =
            |unit: &[u8]| unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
        let character = |unit| char::from_u32(point(unit)).unwrap_or(char::REPLACEMENT_CHARACTER);
        Some(bytes.chunks(width).map(character).collect())
    }
}

/// Whether a file belongs to an installed package or its script, the standard library, or generated
/// code.
fn is_library(file: &str) -> bool {
    let markers = ["-packages/", "/lib/python3", "/lib64/python3", "/torchinductor_"];
    markers.iter().any(|marker| file.contains(marker))
        || ["<frozen ", "<shim>", "<eval_with_key>", "<@beartype"]
            .iter()
            .any(|marker| file.starts_with(marker))
        || file.rsplit_once("/bin/").is_some_and(|(_, name)| !name.contains(['.', '/']))
}
