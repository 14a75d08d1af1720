//! Finds the flag that Python sets while it collects garbage, which no frame shows.

use crate::{
    memory_reader::{Memory, MemoryReader},
    symbols::symbol,
};

/// Up to 3.12, the collector's state is within this many bytes of the interpreter's start.
const SEARCHED: usize = 2048;
/// There, `generation0` points this far behind itself, and the flag is this far ahead of it.
const TO_GENERATIONS: usize = 72;
const TO_FLAG: usize = 104;

pub fn find_flag(minor: u32) -> Option<usize> {
    // SAFETY: this is the function's type, and it only reads a pointer.
    let interpreter = unsafe { symbol::<extern "C" fn() -> usize>(c"PyInterpreterState_Main") }?();
    let word = |address| MemoryReader::CHECKED.word(address);
    // From 3.13, the runtime starts with a table of offsets for debuggers.
    let entries = match minor {
        13 => [80, 576],
        14 => [88, 656],
        15 => [88, 760],
        _ => {
            let mut fields = (interpreter..interpreter + SEARCHED).step_by(8);
            let points_back = |&field: &usize| word(field) == field.checked_sub(TO_GENERATIONS);
            return fields.find(points_back).map(|field| field + TO_FLAG);
        }
    };
    // SAFETY: only the variable's address is taken.
    let table = unsafe { symbol::<usize>(c"_PyRuntime") }?;
    entries.iter().try_fold(interpreter, |address, entry| address.checked_add(word(table + entry)?))
}
