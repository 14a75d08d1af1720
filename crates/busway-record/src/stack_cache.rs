//! The native stacks that the recording has defined, kept so that each is unwound only once.

use busway_data::recording::Id;
use foldhash::HashMap;

use crate::maps::Mapping;

#[derive(Clone, Copy)]
pub struct ReturnAddress {
    pub address: u64,
    /// The location on the stack that holds the address.
    pub slot: u64,
}

/// A stack's return addresses, innermost first, and its ID in the recording.
type Stack = (Vec<ReturnAddress>, Id);

/// Unwinding takes tens of microseconds. If every return address of a cached stack is still in its
/// slot, the current stack is the same one, and checking that takes only a few loads.
#[derive(Default)]
pub struct StackCache {
    /// The key is a thread ID and a stack pointer.
    pub by_depth: HashMap<(u32, u64), Vec<Stack>>,
    pub mappings: Vec<Mapping>,
}
