//! The CUPTI recorder that `busway record` makes CUDA load into other programs.
//!
//! Only a build with `--cfg busway_preload` exports the entry points. Without that flag this is an
//! ordinary library: the command uses it to pass on the [`Settings`], and a program can use it to
//! [`start`] recording itself.
//!
//! All of this code runs inside the user's process, and must never crash or hang it. On a failure
//! it prints the reason once, and lets the program continue.

#![cfg_attr(not(busway_preload), allow(dead_code))]

mod activities;
mod callbacks;
mod calls;
mod clock;
mod contents;
mod context_changes;
mod counters;
mod driver_call;
mod file_sources;
mod find_cupti;
mod log;
mod maps;
mod memory_reader;
mod migrations;
mod nvtx;
mod open_ranges;
mod preload;
mod python;
mod sampling;
mod session;
mod settings;
mod sites;
mod stack_cache;
mod stderr;
mod symbols;
mod thread_id;
mod tracing;
mod window;
mod writer;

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
    // Some programs, such as those that use Lightning, cause a second call.
    static WAS_CALLED: AtomicBool = AtomicBool::new(false);
    if !WAS_CALLED.swap(true, Relaxed) {
        busway_host::mapped_file::note_process_start();
        hook_guard(|| Settings::from_environment().map(session::start_injected));
    }
    1
}
