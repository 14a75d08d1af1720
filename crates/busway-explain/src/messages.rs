//! Where messages go.

use std::{
    fmt::Display,
    io::{self, Write},
};

use busway_render::printable;

/// Tells the user something on stderr. Unlike `eprintln!`, it survives a closed one.
pub fn notice(message: impl Display) {
    let _ = writeln!(io::stderr(), "busway: {}", printable(&message.to_string()));
}
