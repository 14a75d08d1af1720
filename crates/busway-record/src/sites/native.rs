//! Captures a call's native stack. The command resolves its symbols and lines afterwards.

use std::{
    ffi::{c_int, c_void},
    hint,
};

use busway_data::recording::{Id, Record};

use crate::{
    log::{self, Log},
    maps,
    stack_cache::ReturnAddress,
    thread_id,
};

const MAX_FRAMES: usize = 32;
/// How many stacks are cached for one thread and stack pointer.
const MAX_STACKS_PER_DEPTH: usize = 64;
/// Frames in these libraries belong to CUDA or to busway, and never to the program.
const SKIPPED_LIBRARIES: [&str; 4] = ["libbusway", "libcuda.so", "libcudart", "libcupti"];

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        returns: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> u64;
    fn _Unwind_GetCFA(frame: *mut c_void) -> u64;
}

#[inline(never)]
pub fn current() -> Option<Id> {
    let marker = 0u8;
    let depth = hint::black_box(&raw const marker) as u64;
    let key = (thread_id::current(), depth);
    // SAFETY: each slot is in this thread's stack, above the frames that have matched so far.
    let is_unchanged = |entry: &ReturnAddress| unsafe {
        (entry.slot as *const u64).read_volatile() == entry.address
    };
    let cached = log::with_state(|log| {
        let candidates = log.stacks.by_depth.get(&key)?;
        candidates.iter().find(|stack| stack.0.iter().all(is_unchanged)).map(|stack| stack.1)
    })?;
    if cached.is_some() {
        return cached;
    }
    let mut returns = Vec::<ReturnAddress>::with_capacity(MAX_FRAMES);
    // SAFETY: `visit` takes this vector.
    unsafe { _Unwind_Backtrace(visit, (&raw mut returns).cast()) };
    returns.retain(|entry| entry.slot > depth);
    log::with_state(|log| define_stack(log, key, returns))
}

unsafe extern "C" fn visit(frame: *mut c_void, returns: *mut c_void) -> c_int {
    const CONTINUE: c_int = 0;
    const STOP: c_int = 5;
    // SAFETY: the unwinder passes its frame and our vector. On x86-64 a call leaves its return
    // address just below the caller's stack pointer.
    unsafe {
        let (address, slot) = (_Unwind_GetIP(frame), _Unwind_GetCFA(frame).wrapping_sub(8));
        let returns = &mut *returns.cast::<Vec<ReturnAddress>>();
        returns.extend((address != 0).then_some(ReturnAddress { address, slot }));
        if returns.len() < MAX_FRAMES { CONTINUE } else { STOP }
    }
}

fn define_stack(log: &mut Log, key: (u32, u64), returns: Vec<ReturnAddress>) -> Id {
    let mut mappings = std::mem::take(&mut log.stacks.mappings);
    if returns.iter().any(|entry| maps::containing(&mappings, entry.address).is_none()) {
        mappings = maps::executable();
    }
    let frame = |entry: &ReturnAddress| {
        let mapping = maps::containing(&mappings, entry.address).filter(|mapping| {
            mapping.is_file()
                && !SKIPPED_LIBRARIES.iter().any(|name| mapping.file_name().starts_with(name))
        })?;
        Some((log.name(mapping.path.as_bytes()), mapping.file_offset(entry.address)))
    };
    let frames = returns.iter().filter_map(frame).collect();
    let id = log.new_id(size_of_val(&returns[..]));
    log.define(&Record::Stack { id, frames });
    log.stacks.mappings = mappings;
    let candidates = log.stacks.by_depth.entry(key).or_default();
    candidates.truncate(MAX_STACKS_PER_DEPTH - 1);
    candidates.insert(0, (returns, id));
    id
}
