//! The command as a user meets it.

#[path = "../common/mod.rs"]
mod common;
mod demo;
mod env;
mod foreign_programs;
mod run;
mod signals;
