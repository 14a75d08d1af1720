//! Where in the program a call came from.

mod line_table;
mod native;
mod python;

use std::sync::OnceLock;

use busway_data::recording::Id;

use python::Python;

use crate::log;

static PYTHON: OnceLock<Python> = OnceLock::new();

/// Gives a warning if the process has a Python that cannot be read. `at_exit` is called when that
/// Python ends.
pub fn find_python(at_exit: extern "C" fn()) -> Option<String> {
    if PYTHON.get().is_some() {
        return None;
    }
    match Python::find(at_exit)? {
        Ok(python) => PYTHON.set(python).ok().and(None),
        Err(version) => Some(format!(
            "busway knows Python 3.10 to 3.15, and this is {version}, so calls have no Python lines."
        )),
    }
}

pub fn here() -> Option<Id> {
    match PYTHON.get().and_then(Python::line) {
        Some(line) => log::with_many(0, |log| log.name(line.as_bytes())),
        None => native::here(),
    }
}
