//! The recorder that `busway record` has CUDA load into other programs.
//!
//! Only a build with `--cfg busway_preload` exports its entry points. Without it this is an ordinary
//! library, which gives the command its side of the [`Settings`], and lets a program [`start`] recording itself.
//!
//! Everything here runs inside someone else's process: it must not crash or hang it, and on any
//! failure it says why once and leaves the program alone.

#![cfg_attr(not(busway_preload), allow(dead_code))]

mod activities;
mod callbacks;
mod calls;
mod clock;
mod contents;
mod contexts;
mod counters;
mod driver_call;
mod file;
mod find_cupti;
mod log;
mod maps;
mod migrations;
mod nvtx;
mod open_ranges;
mod peek;
mod preload;
mod session;
mod settings;
mod sites;
mod stack_cache;
mod stderr;
mod symbols;
mod thread_id;
mod tracing;

use std::{
    ffi::c_int,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use busway_host::hook_guard;

pub use clock::now;
pub use nvtx::initialize as initialize_nvtx;
pub use session::{start, stop};
pub use settings::{Extras, Settings, unique};

/// The driver calls this from `cuInit`, in the library that `CUDA_INJECTION64_PATH` names.
#[cfg_attr(busway_preload, unsafe(export_name = "InitializeInjection"))]
extern "C" fn initialize() -> c_int {
    // Some programs have it called twice, as Lightning does.
    static WAS_CALLED: AtomicBool = AtomicBool::new(false);
    if !WAS_CALLED.swap(true, Relaxed) {
        hook_guard(|| Settings::from_environment().map(session::begin));
    }
    1
}
