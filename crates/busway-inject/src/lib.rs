//! The hooks that `busway run` preloads into other programs.
//!
//! Only a build with `--cfg busway_preload` exports them. Without it this is an ordinary library,
//! which gives the command its side of the [`stats`].
//!
//! Everything here runs inside someone else's process: it must not crash, hang, print or change
//! `errno`, and it hands a call to the real function whenever it is in doubt.

#![cfg_attr(not(busway_preload), allow(dead_code))]

mod allocations;
mod blocking;
mod engines;
mod hooks;
mod loader;
mod pinned;
mod recorder;
mod runs;
mod shared_engine;
pub mod stats;
mod summary;
mod takeover;
mod verify;

/// Runs before every other library's constructor (`-z initfirst`), so before OpenMP can pin the
/// main thread. The C library is not fully set up yet.
extern "C" fn at_load() {
    busway::host::Cpus::at_start();
    busway::host::mapped_file::note_process_start();
    loader::fork_lock::register();
    hooks::memory::find_next_functions();
    hooks::dladdr::find_next_functions();
    hooks::relocations::patch_at_load();
}

#[cfg(busway_preload)]
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;
