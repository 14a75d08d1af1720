//! Reads the Python interpreter's structures from memory.
//!
//! Frameworks release the GIL around copies, and taking it inside CUDA could deadlock.

mod code;
mod frames;
mod garbage_collector;
mod layout;
mod line_cache;
mod line_table;
mod page_cache;

use std::{
    env,
    ffi::{CStr, c_char, c_int},
    sync::OnceLock,
};

pub use frames::Frame;
use layout::Layout;
pub use line_cache::LineCache;
pub use page_cache::PageCache;

use crate::{
    memory_reader::{Memory, MemoryReader},
    symbols::symbol,
};

static PYTHON: OnceLock<Python> = OnceLock::new();

pub struct Python {
    minor: u32,
    layout: Layout,
    /// The extra size of an object's header, which is 16 bytes in a free-threaded build.
    padding: usize,
    code_type: usize,
    /// Where a code object's instructions start.
    instructions: usize,
    is_initialized: extern "C" fn() -> c_int,
    this_thread_state: extern "C" fn() -> usize,
    /// The address of the flag that is set during garbage collection.
    pub collecting_flag: Option<usize>,
    /// The working directory, with a trailing slash.
    working_folder: String,
}

/// Finds the process's Python interpreter, and has it call `at_exit` when it finalises. Returns a
/// warning if its version is not supported.
pub fn find(at_exit: extern "C" fn()) -> Option<String> {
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

pub fn get() -> Option<&'static Python> {
    PYTHON.get()
}

impl Python {
    /// Returns `None` if the process runs no Python, and the version as an error if it is not
    /// supported.
    fn find(at_exit: extern "C" fn()) -> Option<Result<Self, String>> {
        // SAFETY: these are the symbols' types in every Python 3, and none of them needs the GIL.
        unsafe {
            let is_initialized: extern "C" fn() -> c_int = symbol(c"Py_IsInitialized")?;
            (is_initialized() != 0).then_some(())?;
            symbol::<extern "C" fn(extern "C" fn()) -> c_int>(c"Py_AtExit")?(at_exit);
            let version = symbol::<extern "C" fn() -> *const c_char>(c"Py_GetVersion")?();
            let version = CStr::from_ptr(version).to_string_lossy();
            let version = version.split(' ').next()?;
            let [code_type, type_type]: [usize; 2] =
                [symbol(c"PyCode_Type")?, symbol(c"PyType_Type")?];
            let this_thread_state: extern "C" fn() -> usize =
                symbol(c"PyGILState_GetThisThreadState")?;
            let known = || {
                // A pre-release, such as 3.15.0a1, may have another layout, so it must fail to
                // parse.
                let (minor, patch) = version.strip_prefix("3.")?.split_once('.')?;
                let (minor, _) =
                    (minor.parse().ok()?, patch.trim_end_matches('+').parse::<u32>().ok()?);
                let word = |offset| MemoryReader::direct().word(code_type + offset);
                let padding =
                    [0, 16].into_iter().find(|padding| word(padding + 8) == Some(type_type))?;
                (padding == 0 || (13..=14).contains(&minor)).then_some(())?;
                Some(Self {
                    minor,
                    layout: Layout::of(minor)?,
                    padding,
                    code_type,
                    instructions: word(padding + 32)?,
                    is_initialized,
                    this_thread_state,
                    collecting_flag: garbage_collector::find_flag(minor),
                    working_folder: format!(
                        "{}/",
                        env::current_dir().unwrap_or_default().display()
                    ),
                })
            };
            Some(known().ok_or_else(|| version.to_owned()))
        }
    }

    /// Returns the address of the calling thread's state, which is zero if it has run no Python.
    /// Returns `None` once Python has finalised.
    pub fn this_thread_state(&self) -> Option<usize> {
        ((self.is_initialized)() != 0).then(|| (self.this_thread_state)())
    }

    fn field_address(&self, object: usize, offset: usize) -> usize {
        object.wrapping_add(self.padding + offset)
    }
}
