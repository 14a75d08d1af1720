//! Reads a frame's file, function and line from its code object.

use super::{Frame, Python, line_table};
use crate::memory_reader::{Memory, MemoryReader};

const MAX_STRING_LEN: usize = 4096;
const MAX_LINE_TABLE_LEN: usize = 1 << 20;

/// A frame whose code object has been checked.
pub struct Code {
    frame: Frame,
    file: String,
}

impl Code {
    /// Whether its file is the user's own, and not an installed package or its script, the standard
    /// library, or generated code.
    pub fn is_users(&self) -> bool {
        let folders = ["-packages/", "/lib/python3", "/lib64/python3", "/torchinductor_"];
        let generated = ["<frozen ", "<eval_with_key>", "<@beartype"];
        let is_script =
            self.file.rsplit_once("/bin/").is_some_and(|(_, name)| !name.contains(['.', '/']));
        !(is_script
            || folders.iter().any(|folder| self.file.contains(folder))
            || generated.iter().any(|start| self.file.starts_with(start)))
    }
}

impl Python {
    /// Returns `None` for a frame that has no code, or only the interpreter's own.
    pub fn code(&self, frame: Frame, reader: MemoryReader) -> Option<Code> {
        (reader.word(self.field_address(frame.code, 8))? == self.code_type).then_some(())?;
        let file = reader.word(self.field_address(frame.code, self.layout.file))?;
        let file = self.read_string(file, reader)?;
        (!["<shim>", "__init__"].contains(&file.as_str())).then_some(Code { frame, file })
    }

    /// Gives `file:line in function`.
    pub fn describe(&self, code: &Code, reader: MemoryReader) -> Option<String> {
        let (layout, frame) = (&self.layout, &code.frame);
        let field = reader.fields(self.field_address(frame.code, 0), layout.line_table + 8)?;
        let table = field(layout.line_table);
        let table_len = reader.word(self.field_address(table, 16))?.min(MAX_LINE_TABLE_LEN);
        let table = reader.bytes(self.field_address(table, 32), table_len)?;
        let lines = match self.minor {
            10 => line_table::decode_pairs(&table, 2 * frame.instruction),
            _ => line_table::decode_locations(
                &table,
                self.instruction_offset(frame, 2 * field(16) as u32 as usize, reader)?,
            ),
        };
        let line = i64::from(field(layout.first_line) as i32) + lines.unwrap_or(0);
        let file = self.short_path(&code.file);
        Some(match self.read_string(field(layout.file + 8), reader)?.as_str() {
            "<module>" => format!("{file}:{line}"),
            function => format!("{file}:{line} in {function}"),
        })
    }

    /// Cuts a path to what an import would name.
    fn short_path<'p>(&self, path: &'p str) -> &'p str {
        let in_package = path.rsplit_once("-packages/").map(|parts| parts.1);
        let in_standard_library = || Some(path.rsplit_once("/python3.")?.1.split_once('/')?.1);
        let in_working_folder = || path.strip_prefix(&self.working_folder);
        in_package.or_else(in_standard_library).or_else(in_working_folder).unwrap_or(path)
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
