//! Finds a call's site: the Python line or the native stack that made it.

mod line_table;
mod native;
mod python;

use std::sync::OnceLock;

use busway_data::recording::Id;

use python::Python;

use crate::log;

static PYTHON: OnceLock<Python> = OnceLock::new();

/// Finds the process's Python interpreter, and has it call `at_exit` when it finalises. Returns a
/// warning if its version is not supported.
pub fn find_python(at_exit: extern "C" fn()) -> Option<String> {
    if PYTHON.get().is_some() {
        return None;
    }
    match Python::find(at_exit)? {
        Ok(python) => PYTHON.set(python).ok().and(None),
        Err(version) => Some(format!(
            "Python lines are not recorded: busway supports Python 3.10 to 3.15, and this is {version}."
        )),
    }
}

pub fn current() -> Option<Id> {
    match PYTHON.get().and_then(Python::line) {
        Some(line) => log::with_state(|log| log.name(line.as_bytes())),
        None => native::current(),
    }
}
