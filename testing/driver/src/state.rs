//! Everything that the driver knows, behind one lock that is never held while waiting.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
};

use crate::{
    contexts::Context,
    memory::Allocation,
    streams::{Event, Stream},
    timeline::Work,
};

pub type Handle = usize;

pub struct State {
    last_handle: Handle,
    pub contexts: BTreeMap<Handle, Context>,
    pub streams: BTreeMap<Handle, Stream>,
    pub events: BTreeMap<Handle, Event>,
    pub graphs: BTreeMap<Handle, Vec<Work>>,
    pub allocations: BTreeMap<u64, Allocation>,
    /// Virtual address reservations, by start, with their lengths.
    pub reservations: BTreeMap<u64, usize>,
}

pub fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State {
        last_handle: 1000,
        contexts: BTreeMap::new(),
        streams: BTreeMap::new(),
        events: BTreeMap::new(),
        graphs: BTreeMap::new(),
        allocations: BTreeMap::new(),
        reservations: BTreeMap::new(),
    });
    STATE.lock().unwrap()
}

impl State {
    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 1;
        self.last_handle
    }
}
