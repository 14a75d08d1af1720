//! The state of a stream, its graph capture and an event.

use std::thread::ThreadId;

use crate::{
    abi::Handle,
    stream_thread::{Completion, StreamThread, Work},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Legacy,
    PerThread(ThreadId),
    Blocking,
    NonBlocking,
    Green(Handle),
}

pub struct Stream {
    pub context: Handle,
    pub kind: Kind,
    pub thread: StreamThread,
    pub capture: Option<Capture>,
}

pub struct Capture {
    pub work: Vec<Work>,
    pub is_global: bool,
    pub is_valid: bool,
}

pub struct Event {
    pub context: Handle,
    pub done: Completion,
    pub is_timed: bool,
}

impl Stream {
    pub fn last(&self) -> Completion {
        self.thread.last.clone()
    }

    pub fn is_ordered_with(&self, other: &Self) -> bool {
        let blocks = |kind| matches!(kind, Kind::Blocking | Kind::PerThread(_));
        self.context == other.context
            && ((self.kind == Kind::Legacy && blocks(other.kind))
                || (blocks(self.kind) && other.kind == Kind::Legacy))
    }
}
