//! Finds a call's site: the Python line or the native stack that made it.

mod native;
mod python;

use busway_data::recording::Id;

pub use python::note_first_thread;

use crate::log;

pub fn current() -> Option<Id> {
    match crate::python::get().and_then(python::current) {
        Some(line) => log::with_state(|log| log.name(line.as_bytes())),
        None => native::current(),
    }
}
