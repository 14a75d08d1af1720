//! Walks a thread's Python frames.

use std::ops::ControlFlow;

use super::Python;
use crate::memory_reader::Memory;

/// Python's default recursion limit is 1,000.
const MAX_FRAMES: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The address of its code object, or of some other object in a frame that enters the interpreter.
    pub code: usize,
    /// The current instruction's index in Python 3.10, and its address in later versions.
    pub instruction: usize,
}

impl Python {
    /// Visits the frames of a thread's state, innermost first. Returns `None` if the chain is broken.
    pub fn walk(
        &self,
        state: usize,
        memory: &impl Memory,
        mut visit: impl FnMut(Frame) -> ControlFlow<()>,
    ) -> Option<()> {
        let layout = &self.layout;
        let follow = |address: usize, offset: &usize| memory.word(address.checked_add(*offset)?);
        let mut address = layout.to_frame.iter().try_fold(state, follow)?;
        for _ in 0..MAX_FRAMES {
            if address == 0 {
                return Some(());
            }
            let field = memory.fields(address, layout.instruction + 8)?;
            address = field(layout.previous);
            let instruction = match field(layout.instruction) {
                index if self.minor == 10 => index as u32 as usize,
                address => address,
            };
            // The low bits are a tag from 3.14.
            let code = field(layout.code) & !7;
            if code != 0 && visit(Frame { code, instruction }).is_break() {
                return Some(());
            }
        }
        None
    }
}
