//! The native stack of a call. The command finds its symbols and lines afterwards.

use std::{
    ffi::{c_int, c_void},
    hint,
};

use busway_data::recording::{Id, Record};
use foldhash::HashMap;

use crate::{
    calls::thread,
    log::{self, Log},
    maps::{self, Mapping},
};

const MOST_FRAMES: usize = 32;
/// Of the stacks that reach the same depth.
const MOST_CANDIDATES: usize = 64;
/// Frames in these are never the program's.
const PLUMBING: [&str; 4] = ["libbusway", "libcuda.so", "libcudart", "libcupti"];

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        returns: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> u64;
    fn _Unwind_GetCFA(frame: *mut c_void) -> u64;
}

/// A return address, and its place on the stack.
#[derive(Clone, Copy)]
struct Return {
    address: u64,
    place: u64,
}

type Stack = (Vec<Return>, Id);

/// Unwinding takes tens of microseconds. A stack whose return addresses are all still in their places
/// is the same stack, and that takes a few loads to see.
#[derive(Default)]
pub struct KnownStacks {
    /// By thread and stack pointer.
    by_depth: HashMap<(u32, u64), Vec<Stack>>,
    mappings: Vec<Mapping>,
}

#[inline(never)]
pub fn here() -> Option<Id> {
    let marker = 0u8;
    let depth = hint::black_box(&raw const marker) as u64;
    let key = (thread(), depth);
    // SAFETY: each place is in this thread's stack, above the frames that have matched so far.
    let is_in_place =
        |step: &Return| unsafe { (step.place as *const u64).read_volatile() == step.address };
    let known = log::with_many(0, |log| {
        let candidates = log.stacks.by_depth.get(&key)?;
        candidates.iter().find(|stack| stack.0.iter().all(is_in_place)).map(|stack| stack.1)
    })?;
    if known.is_some() {
        return known;
    }
    let mut returns = Vec::<Return>::with_capacity(MOST_FRAMES);
    // SAFETY: `visit` takes this vector.
    unsafe { _Unwind_Backtrace(visit, (&raw mut returns).cast()) };
    returns.retain(|step| step.place > depth);
    log::with_many(0, |log| remember(log, key, returns))
}

unsafe extern "C" fn visit(frame: *mut c_void, returns: *mut c_void) -> c_int {
    const GO_ON: c_int = 0;
    const STOP: c_int = 5;
    // SAFETY: the unwinder passes its frame and our vector. On x86-64 a call leaves its return
    // address just below the caller's stack pointer.
    unsafe {
        let (address, place) = (_Unwind_GetIP(frame), _Unwind_GetCFA(frame).wrapping_sub(8));
        let returns = &mut *returns.cast::<Vec<Return>>();
        returns.extend((address != 0).then_some(Return { address, place }));
        if returns.len() < MOST_FRAMES { GO_ON } else { STOP }
    }
}

fn remember(log: &mut Log, key: (u32, u64), returns: Vec<Return>) -> Id {
    let mut mappings = std::mem::take(&mut log.stacks.mappings);
    fn find<'m>(mappings: &'m [Mapping], step: &Return) -> Option<&'m Mapping> {
        let index = mappings.partition_point(|mapping| mapping.addresses.end <= step.address);
        mappings.get(index).filter(|mapping| mapping.addresses.contains(&step.address))
    }
    if returns.iter().any(|step| find(&mappings, step).is_none()) {
        mappings = maps::executable();
    }
    let frame = |step: &Return| {
        let mapping = find(&mappings, step).filter(|mapping| {
            mapping.path.starts_with('/')
                && !PLUMBING.iter().any(|name| mapping.file_name().starts_with(name))
        })?;
        let offset = step.address - mapping.addresses.start + mapping.offset;
        Some((log.name(mapping.path.as_bytes()), offset))
    };
    let frames = returns.iter().filter_map(frame).collect();
    let id = log.new_id(size_of_val(&returns[..]));
    log.define(&Record::Stack { id, frames });
    log.stacks.mappings = mappings;
    let candidates = log.stacks.by_depth.entry(key).or_default();
    candidates.truncate(MOST_CANDIDATES - 1);
    candidates.insert(0, (returns, id));
    id
}
