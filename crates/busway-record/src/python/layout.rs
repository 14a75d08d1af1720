//! Where each version of CPython keeps its frames and code.

/// Offsets in CPython's structures, which are fixed within a minor version.
pub struct Layout {
    /// The chain of pointer offsets from a thread state to its innermost frame.
    pub to_frame: &'static [usize],
    /// The next three offsets are in a frame.
    pub code: usize,
    pub previous: usize,
    pub instruction: usize,
    /// The next three are in a code object. The function's name is the field after `file`.
    pub file: usize,
    pub first_line: usize,
    pub line_table: usize,
    /// Where a string's characters start, if they are ASCII and if not.
    pub characters: [usize; 2],
}

impl Layout {
    pub fn of(minor: u32) -> Option<Self> {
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
