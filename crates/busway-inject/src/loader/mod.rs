//! What the dynamic loader has loaded, and the functions that it would have bound without us.
//!
//! This code runs before the C library and any sanitizer have started. It allocates nothing, and it
//! never calls `dlopen`, which would run other libraries' constructors early.

pub mod fork_lock;
mod module;
mod next;

pub use module::{Module, Symbols, find_module};
pub use next::{Dlsym, NextFunction, find_global, next_definition, next_dlsym};
